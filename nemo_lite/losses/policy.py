"""GRPO's losses. Each returns one policy term for each token that the model wrote.

The task multiplies the term by the sampler's correction, adds `beta` times the KL term, and divides the sum
as `normalizer` says: by the step's tokens, by each completion's and then by their number, or by a constant.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nemo_lite.losses.base import Loss
from nemo_lite.losses.inputs import SampledLogProbs


@dataclass(eq=False, kw_only=True)
class DAPOLoss(Loss):
    """PPO's clipped objective, as a mean over the step's tokens (Yu et al. 2025, arXiv:2503.14476)."""

    normalizer: ClassVar[str] = "tokens"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0

    def forward(self, tokens: SampledLogProbs) -> Tensor:
        ratio = tokens.ratio
        return -torch.minimum(ratio * tokens.advantages, ratio.clamp(*self._bounds) * tokens.advantages)

    def clipped(self, tokens: SampledLogProbs) -> dict[str, Tensor]:
        """For each metric, the tokens that it counts."""
        low = (tokens.ratio < self._bounds[0]) & (tokens.advantages < 0)
        high = (tokens.ratio > self._bounds[1]) & (tokens.advantages > 0)
        return {
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low | high,
        }

    @property
    def _bounds(self) -> tuple[float, float]:
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)


class GRPOLoss(DAPOLoss):
    """Each completion weighs the same, however long it is (Shao et al. 2024, arXiv:2402.03300)."""

    normalizer = "completions"


class DrGRPOLoss(DAPOLoss):
    """The divisor does not depend on what was written (Liu et al. 2025, arXiv:2503.20783)."""

    normalizer = "constant"


class GSPOLoss(GRPOLoss):
    """One ratio for a whole completion: the geometric mean (Zheng et al. 2025, arXiv:2507.18071)."""

    per_completion: ClassVar[bool] = True


@dataclass(eq=False, kw_only=True)
class CISPOLoss(Loss):
    """It caps a token's weight, and never drops its gradient (MiniMax 2025, arXiv:2506.13585)."""

    normalizer: ClassVar[str] = "tokens"
    epsilon_high: float = 5.0
    beta: float = 0.0

    def forward(self, tokens: SampledLogProbs) -> Tensor:
        return -tokens.ratio.detach().clamp(max=self.epsilon_high) * tokens.advantages * tokens.policy

    def clipped(self, tokens: SampledLogProbs) -> dict[str, Tensor]:
        return {"cispo_clip_ratio": (tokens.ratio > self.epsilon_high) & (tokens.advantages > 0)}


@dataclass(eq=False, kw_only=True)
class SAPOLoss(Loss):
    """A sigmoid takes the place of the clip (Gao et al. 2025, arXiv:2511.20347)."""

    normalizer: ClassVar[str] = "completions"
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    beta: float = 0.0

    def forward(self, tokens: SampledLogProbs) -> Tensor:
        slope = torch.where(tokens.advantages > 0, self.sapo_temperature_pos, self.sapo_temperature_neg)
        return -tokens.advantages * 4 / slope * torch.sigmoid(slope * (tokens.ratio - 1))
