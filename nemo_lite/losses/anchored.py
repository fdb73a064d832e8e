"""DPO losses that pull each answer's own reward, beta times its log-ratio, up or down."""

from dataclasses import dataclass

from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from nemo_lite.losses.base import Loss
from nemo_lite.losses.inputs import PairLogProbs


@dataclass(eq=False, kw_only=True)
class _AnchoredLoss(Loss):
    needs_reference = True

    beta: float = 0.1
    ld_alpha: float | None = None

    def rewards(self, pairs: PairLogProbs) -> tuple[Tensor, Tensor]:
        pairs = pairs.with_tails_weighted(self.ld_alpha)
        return self.beta * pairs.chosen_log_ratio, self.beta * pairs.rejected_log_ratio


class NCAPairLoss(_AnchoredLoss):
    """Pairwise NCA (Chen et al. 2024, arXiv:2402.05369)."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        chosen, rejected = self.rewards(pairs)
        return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


class BCOPairLoss(_AnchoredLoss):
    """BCO (Jung et al. 2024, arXiv:2404.04656), with no reward shift, as in TRL."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        chosen, rejected = self.rewards(pairs)
        return -logsigmoid(chosen) - logsigmoid(-rejected)


class SPPOHardLoss(_AnchoredLoss):
    """SPPO (Wu et al. 2024, arXiv:2405.00675), where the chosen answer wins with probability 1."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        chosen, rejected = self.rewards(pairs)
        return ((chosen - 0.5).square() + (rejected + 0.5).square()) / self.beta**2


class APOZeroLoss(_AnchoredLoss):
    """APO-zero (D'Oosterlinck et al. 2024, arXiv:2408.06266): for chosen answers better than the model's."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        chosen, rejected = self.rewards(pairs)
        return sigmoid(-chosen) + sigmoid(rejected)


class APODownLoss(_AnchoredLoss):
    """APO-down (the same paper): for chosen answers worse than the model's."""

    def forward(self, pairs: PairLogProbs) -> Tensor:
        chosen, rejected = self.rewards(pairs)
        return sigmoid(chosen) + sigmoid(rejected - chosen)
