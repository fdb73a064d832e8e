"""Losses over a head's outputs."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid

from nemo_lite.losses.base import Loss
from nemo_lite.losses.inputs import LabelledOutputs, PairRewards


@dataclass(eq=False, kw_only=True)
class BradleyTerryLoss(Loss):
    """Bradley-Terry, with Llama 2's margin (arXiv:2307.09288) and centring (arXiv:2312.09244)."""

    center_rewards_coefficient: float | None = None

    def forward(self, pairs: PairRewards) -> Tensor:
        losses = -logsigmoid(pairs.chosen - pairs.rejected - pairs.margin)
        if self.center_rewards_coefficient:
            return losses + self.center_rewards_coefficient * (pairs.chosen + pairs.rejected).square()
        return losses


class ClassificationLoss(Loss):
    """Cross-entropy, BCE with logits or MSE, by the problem type, as transformers' heads choose."""

    def forward(self, rows: LabelledOutputs) -> Tensor:
        if rows.problem_type == "single_label_classification":
            return cross_entropy(rows.outputs, rows.labels, reduction="none")
        if rows.problem_type == "multi_label_classification":
            return binary_cross_entropy_with_logits(rows.outputs, rows.labels, reduction="none").mean(-1)
        return (rows.outputs - rows.labels).square().mean(-1)
