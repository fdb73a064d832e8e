"""Preference losses over each answer's mean log-probability, with no reference model."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_lite.losses.base import Loss
from nemo_lite.losses.inputs import PairLogProbs


@dataclass(eq=False, kw_only=True)
class SimPOLoss(Loss):
    """SimPO (Meng et al. 2024, arXiv:2405.14734)."""

    needs_reference = False

    beta: float = 2.0  # It scales a mean over tokens, where DPO's scales a sum.
    simpo_gamma: float = 0.5
    label_smoothing: float = 0.0

    def forward(self, pairs: PairLogProbs) -> Tensor:
        margin = pairs.policy_chosen / pairs.chosen_counts - pairs.policy_rejected / pairs.rejected_counts
        logit = self.beta * margin - self.simpo_gamma
        # (1 - e) L(z) + e L(-z), with L(-z) = L(z) + z.
        return -logsigmoid(logit) + self.label_smoothing * logit


@dataclass(eq=False, kw_only=True)
class ORPOLoss(Loss):
    """ORPO (Hong et al. 2024, arXiv:2403.07691). `beta` is the paper's lambda.

    As in TRL, the NLL term covers the prompt as well as the chosen answer.
    """

    needs_reference = False
    needs_prompt = True

    beta: float = 0.1

    def forward(self, pairs: PairLogProbs) -> Tensor:
        chosen = _log_odds(pairs.policy_chosen / pairs.chosen_counts)
        rejected = _log_odds(pairs.policy_rejected / pairs.rejected_counts)
        return pairs.prompt_and_chosen_nll - self.beta * logsigmoid(chosen - rejected)


def _log_odds(log_p: Tensor) -> Tensor:
    # A memorized answer's probability rounds to 1, where the odds are infinite.
    log_p = log_p.clamp(max=-torch.finfo(torch.float32).eps)
    return log_p - torch.log(-torch.expm1(log_p))
