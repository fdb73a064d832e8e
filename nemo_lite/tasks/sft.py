"""Supervised fine-tuning: the mean negative log-likelihood of the global batch's target tokens."""

from torch import Tensor

from nemo_lite.batching.micro_batch import ThirdSum
from nemo_lite.config.schema import Settings
from nemo_lite.task_specs import SFT
from nemo_lite.task_specs.labels import LabelSpace
from nemo_lite.tasks.base import THIRD, Scored, Task, Totals


class SFTTask(Task):
    spec = SFT

    @classmethod
    def build(cls, settings: Settings, label_space: LabelSpace | None) -> Task:
        return cls()

    @property
    def third_sum(self) -> ThirdSum:
        return "hits"

    def token_gradient(self, totals: Totals) -> float:
        return -1 / totals.first_targets

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        return -scored.outputs[..., :THIRD].sum() / totals.first_targets

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        means = scored.outputs.double().sum((0, 1)) / scored.target_counts.double().sum()
        accuracy = {"token_accuracy": means[THIRD]} if len(means) > THIRD else {}
        return accuracy | {"perplexity": (-means[:THIRD].sum()).exp()}
