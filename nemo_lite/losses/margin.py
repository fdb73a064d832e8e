"""DPO losses that read only the difference between a pair's two scores.

The prompt's partition function cancels in that difference, so these hold for any f-divergence.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_lite.losses.base import Loss
from nemo_lite.losses.inputs import PairLogProbs
from nemo_lite.support.errors import NemoLiteError

_MAX_EXPONENT = 80.0  # In fp32, exp overflows just above 88.


@dataclass(eq=False, kw_only=True)
class _MarginLoss(Loss):
    needs_reference = True

    beta: float = 0.1
    ld_alpha: float | None = None
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5

    def margin(self, pairs: PairLogProbs, *, per_token: bool = False) -> Tensor:
        pairs = pairs.with_tails_weighted(self.ld_alpha)
        chosen, rejected = self._score(pairs.chosen_log_ratio), self._score(pairs.rejected_log_ratio)
        if per_token:
            return chosen / pairs.chosen_counts - rejected / pairs.rejected_counts
        return chosen - rejected

    def _score(self, log_ratio: Tensor) -> Tensor:
        """f'(policy / reference), shifted to be 0 where they agree (Wang et al. 2023, arXiv:2309.16240)."""
        if self.f_divergence_type == "js_divergence":
            return logsigmoid(log_ratio) + math.log(2)
        # Both KL divergences are members of the alpha family.
        alphas = {"reverse_kl": 1.0, "forward_kl": 0.0, "alpha_divergence": self.f_alpha_divergence_coef}
        if self.f_divergence_type not in alphas:
            raise NemoLiteError(f"There is no f_divergence_type {self.f_divergence_type!r}.")
        power = alphas[self.f_divergence_type] - 1
        if power == 0:
            return log_ratio
        return torch.expm1((power * log_ratio).clamp(max=_MAX_EXPONENT)) / power


class SigmoidLoss(_MarginLoss):
    """DPO (Rafailov et al. 2023, arXiv:2305.18290)."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        return -logsigmoid(self.beta * self.margin(pairs))


class SigmoidNormLoss(_MarginLoss):
    """DPO on scores divided by their answers' lengths (Lambert et al. 2024, arXiv:2411.15124)."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        return -logsigmoid(self.beta * self.margin(pairs, per_token=True))


class HingeLoss(_MarginLoss):
    """SLiC's hinge, on log-ratios as in RSO (Liu et al. 2023, arXiv:2309.06657)."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        return torch.relu(1 - self.beta * self.margin(pairs))


class IPOLoss(_MarginLoss):
    """IPO (Azar et al. 2023, arXiv:2310.12036), per token as in TRL. `beta` is the paper's tau."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        return (self.margin(pairs, per_token=True) - 0.5 / self.beta).square()


@dataclass(eq=False, kw_only=True)
class EXOPairLoss(_MarginLoss):
    """EXO (Ji et al. 2024, arXiv:2402.00856): the KL from the policy's preference to the smoothed label."""

    label_smoothing: float = 1e-3

    def forward(self, pairs: PairLogProbs) -> Tensor:
        logit = self.beta * self.margin(pairs)
        outcomes = (logsigmoid(logit), 1 - self.label_smoothing), (logsigmoid(-logit), self.label_smoothing)
        wins, loses = (log_p.exp() * (log_p - math.log(label)) for log_p, label in outcomes)
        return wins + loses


@dataclass(eq=False, kw_only=True)
class RobustLoss(_MarginLoss):
    """Robust DPO (Chowdhury et al. 2024, arXiv:2403.00409): unbiased if that share of labels is flipped."""

    label_smoothing: float = 0.1

    def forward(self, pairs: PairLogProbs) -> Tensor:
        logit, flipped = self.beta * self.margin(pairs), self.label_smoothing
        # The paper's ((1 - e) L(z) - e L(-z)) / (1 - 2e), with L(-z) = L(z) + z.
        return -logsigmoid(logit) - logit * flipped / (1 - 2 * flipped)


@dataclass(eq=False, kw_only=True)
class UDPOLoss(_MarginLoss):
    """Normalized UDPO (arXiv:2607.03248): bounded, so a flipped label cannot dominate a step."""

    label_smoothing: float = 4 / 9  # These are the paper's odds of 0.8.

    def forward(self, pairs: PairLogProbs) -> Tensor:
        logit = self.beta * self.margin(pairs)
        odds = self.label_smoothing / (1 - self.label_smoothing)
        if odds == 0:
            return -logsigmoid(logit)
        scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
        # log((e^z + 1) / (e^z + odds)), with e^z divided out.
        return scale * (logsigmoid(logit - math.log(odds)) - logsigmoid(logit))


@dataclass(eq=False, kw_only=True)
class DiscoPOPLoss(_MarginLoss):
    """DiscoPOP (Lu et al. 2024, arXiv:2406.08414): a gate between the logistic and the exponential loss."""

    discopop_tau: float = 0.05

    def forward(self, pairs: PairLogProbs) -> Tensor:
        logit = self.beta * self.margin(pairs)
        gate = logit / self.discopop_tau
        # The gate goes inside the exponential: outside, a very wrong pair would give 0 * inf.
        return torch.exp(logsigmoid(gate) - logit) - torch.sigmoid(-gate) * logsigmoid(logit)
