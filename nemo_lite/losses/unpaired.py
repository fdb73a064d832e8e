"""Losses for answers that are each labelled desirable or undesirable."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_lite.losses.base import Loss
from nemo_lite.losses.inputs import UnpairedLogProbs
from nemo_lite.support.errors import NemoLiteError


@dataclass(eq=False, kw_only=True)
class _UnpairedLoss(Loss):
    needs_reference = True

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def weighted_loss(self, gain: Tensor, desirable: Tensor) -> Tensor:
        return torch.where(
            desirable,
            self.desirable_weight * torch.sigmoid(-self.beta * gain),
            self.undesirable_weight * torch.sigmoid(self.beta * gain),
        )


class KTOLoss(_UnpairedLoss):
    """KTO (Ethayarajh et al. 2024, arXiv:2402.01306): an answer's gain is its log-ratio above the KL."""

    needs_kl = True

    def forward(self, rows: UnpairedLogProbs) -> Tensor:
        if rows.kl is None:
            raise NemoLiteError("A loss that calls KTOLoss must have needs_kl = True.")
        return self.weighted_loss(rows.log_ratio - rows.kl, rows.desirable)


class APOZeroUnpairedLoss(_UnpairedLoss):
    """Unpaired APO-zero (D'Oosterlinck et al. 2024, arXiv:2408.06266): KTO with the KL fixed at 0."""

    needs_kl = False

    def forward(self, rows: UnpairedLogProbs) -> Tensor:
        return self.weighted_loss(rows.log_ratio, rows.desirable)
