"""Distillation: SFT, with each target's divergence from the teacher in the place of its likelihood."""

from dataclasses import replace

from torch import Tensor, nn

from nemo_lite.batching.targets import Targets, TokenTerms
from nemo_lite.config.task_specs import DISTILL
from nemo_lite.losses import JSDLoss
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks.base import Scored
from nemo_lite.tasks.sft import HITS, LOG_PROB, SFTTask


class DistillTask(SFTTask):
    spec = DISTILL

    def __init__(self, loss: nn.Module) -> None:
        if type(loss) is not JSDLoss:
            raise NemoLiteError("task=distill takes only loss=jsd, as it never holds the logits for another.")
        super().__init__(loss)
        self.beta, self._temperature = loss.beta, loss.temperature

    @property
    def terms(self) -> TokenTerms:
        return replace(super().terms, temperature=self._temperature)

    def _weighted_losses(self, divergences: Tensor, targets: Targets) -> Tensor:
        return divergences * targets.weights

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        means = scored.outputs.double().sum((0, 1)) / scored.target_counts.double().sum()
        return {"agreement": means[HITS], "divergence": means[LOG_PROB]}
