"""A reward model: one score for each answer, trained on pairs."""

from typing import Any

from torch import Tensor, nn

from nemo_lite.config.task_specs import REWARD
from nemo_lite.losses import PairRewards
from nemo_lite.tasks.base import Scored, Task, Totals, losses_of, pair_metrics


class RewardTask(Task):
    spec = REWARD

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.pair_loss = loss

    def predict(self, outputs: Tensor) -> list[dict[str, Any]]:
        return [_prediction(*scores) for scores in outputs[..., 0].tolist()]

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        chosen, rejected = scored.outputs[..., 0].unbind(1)
        # A row's label is its margin, or is empty and sums to 0.
        pairs = PairRewards(chosen=chosen, rejected=rejected, margin=scored.labels.sum(-1))
        return losses_of(self.pair_loss, pairs, len(chosen)).sum() / totals.rows

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        scores = scored.outputs[..., 0].unbind(1)
        return pair_metrics(*scores) if len(scores) == 2 else {}


def _prediction(first: float, second: float | None = None) -> dict[str, Any]:
    if second is None:
        return {"prediction": first, "scores": {"reward": first}}
    winner = "chosen" if first > second else "rejected" if second > first else "tie"
    return {"prediction": winner, "scores": {"chosen": first, "rejected": second}}
