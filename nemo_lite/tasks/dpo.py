"""Preference pairs: the mean pair loss, plus RPO's SFT term (Pang et al. 2024, arXiv:2404.19733)."""

from torch import Tensor, nn

from nemo_lite.batching.targets import PROMPT, TAIL
from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import DPO
from nemo_lite.losses import PairLogProbs
from nemo_lite.tasks.base import (
    Scored,
    Task,
    Totals,
    declared_need,
    losses_of,
    number_option,
    pair_metrics,
)
from nemo_lite.tasks.build_loss import build_loss


class DPOTask(Task):
    spec = DPO

    def __init__(self, loss: nn.Module, rpo_alpha: float | None) -> None:
        super().__init__()
        self.pair_loss, self.rpo_alpha = loss, rpo_alpha
        self.needs_reference = declared_need(loss, "needs_reference")
        self.needs_prompt = getattr(loss, "needs_prompt", False)
        self.beta, self.ld_alpha = number_option(loss, "beta", 1.0), number_option(loss, "ld_alpha", 1.0)

    @classmethod
    def build(cls, settings: Settings, label_space: LabelSpace | None) -> Task:
        return cls(build_loss(settings), settings.task.rpo_alpha)

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        pairs = _pairs(scored, totals)
        losses = losses_of(self.pair_loss, pairs, len(scored.outputs))
        if self.rpo_alpha:
            losses = losses + self.rpo_alpha * pairs.chosen_nll
        return losses.sum() / totals.rows

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        pairs = _pairs(scored, scored.totals)
        if self.needs_reference:
            weighted = pairs.with_tails_weighted(self.ld_alpha)
            chosen, rejected = weighted.chosen_log_ratio, weighted.rejected_log_ratio
        else:
            chosen, rejected = (scored.outputs[..., :PROMPT].sum(-1) / scored.target_counts).unbind(1)
        return pair_metrics(self.beta * chosen, self.beta * rejected) | {
            "log_prob_chosen": pairs.policy_chosen.mean(),
            "log_prob_rejected": pairs.policy_rejected.mean(),
            "nll_chosen": pairs.chosen_nll.mean(),
        }


def _pairs(scored: Scored, totals: Totals) -> PairLogProbs:
    sums = {}
    for model, outputs in (("policy", scored.outputs), ("reference", scored.reference)):
        if outputs is not None:
            sums[f"{model}_chosen"], sums[f"{model}_rejected"] = outputs[..., :PROMPT].sum(-1).unbind(1)
            sums[f"{model}_chosen_tail"], sums[f"{model}_rejected_tail"] = outputs[..., TAIL].unbind(1)
    if scored.outputs.shape[2] > PROMPT:
        sums["policy_prompt"] = scored.outputs[:, 0, PROMPT]
    chosen_counts, rejected_counts = scored.target_counts.unbind(1)
    return PairLogProbs(
        chosen_counts=chosen_counts,
        rejected_counts=rejected_counts,
        mean_chosen_count=totals.first_targets / totals.rows,
        mean_prompt_count=totals.prompt_targets / totals.rows,
        **sums,
    )
