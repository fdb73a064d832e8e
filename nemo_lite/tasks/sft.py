"""Supervised fine-tuning: the mean negative log-likelihood of the global batch's target tokens."""

from torch import Tensor

from nemo_lite.config.schema import Settings
from nemo_lite.task_specs import SFT
from nemo_lite.task_specs.labels import LabelSpace
from nemo_lite.tasks.base import Scored, Task, Totals


class SFTTask(Task):
    spec = SFT

    @classmethod
    def build(cls, settings: Settings, label_space: LabelSpace | None) -> Task:
        return cls()

    def token_gradient(self, totals: Totals) -> float:
        return -1 / totals.first_targets

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        return -scored.outputs.sum() / totals.first_targets

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        nll = -scored.outputs.double().sum() / scored.target_counts.double().sum()
        return {"perplexity": nll.exp()}
