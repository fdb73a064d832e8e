"""Single answers, each labelled desirable or undesirable: the mean loss over rows."""

from torch import Tensor, nn

from nemo_lite.losses import UnpairedLogProbs
from nemo_lite.tasks.base import Scored, Task, Totals, declared_need, number_option, row_losses


class KTOTask(Task):
    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.row_loss = loss
        self.needs_kl = declared_need(loss, "needs_kl")
        # The KL estimate is a mean of log-ratios.
        self.needs_reference = declared_need(loss, "needs_reference") or self.needs_kl
        self.beta = number_option(loss, "beta", 1.0)

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        return row_losses(self.row_loss, _rows(scored), len(scored.outputs)).sum() / totals.rows

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        rows = _rows(scored)
        rewards = self.beta * (rows.log_ratio if self.needs_reference else rows.policy / rows.counts)
        # With only one label among the rows, the other's mean is NaN, and is left out.
        chosen, rejected = rewards[rows.desirable].mean(), rewards[~rows.desirable].mean()
        metrics = {"reward_chosen": chosen, "reward_rejected": rejected, "reward_margin": chosen - rejected}
        if rows.kl is not None:
            metrics["kl"] = rows.kl.mean()
        if self.needs_reference:
            gain = rows.log_ratio if rows.kl is None else rows.log_ratio - rows.kl
            metrics["accuracy"] = (gain.where(rows.desirable, -gain) > 0).double().mean()
        return metrics


def _rows(scored: Scored) -> UnpairedLogProbs:
    return UnpairedLogProbs(
        policy=scored.outputs[:, 0].sum(-1),
        reference=None if scored.reference is None else scored.reference[:, 0].sum(-1),
        counts=scored.target_counts[:, 0],
        desirable=scored.labels[:, 0] > 0,
        kl=scored.kl,
    )
