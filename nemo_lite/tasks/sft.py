"""Supervised fine-tuning: the mean negative log-likelihood of the global batch's target tokens."""

from torch import Tensor

from nemo_lite.tasks.base import Scored, Task, Totals


class SFTTask(Task):
    def token_gradient(self, totals: Totals) -> float:
        return -1 / totals.first_targets

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        return -scored.outputs.sum() / totals.first_targets

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        nll = -scored.outputs.double().sum() / scored.target_counts.double().sum()
        return {"perplexity": nll.exp()}
