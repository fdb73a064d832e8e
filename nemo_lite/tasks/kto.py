"""Single answers, each labelled desirable or undesirable: the mean loss over rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from nemo_lite.batching.micro_batch import send
from nemo_lite.batching.step import Step
from nemo_lite.config.task_specs import KTO
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.losses import UnpairedLogProbs
from nemo_lite.tasks.base import Scored, Scorer, Task, Totals, declared_need, losses_of, number_option


class KTOTask(Task):
    spec = KTO

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.row_loss = loss
        self.needs_kl = declared_need(loss, "needs_kl")
        # The KL estimate is a mean of log-ratios.
        self.needs_reference = declared_need(loss, "needs_reference") or self.needs_kl
        self.beta = number_option(loss, "beta", 1.0)

    def extra_rows(self, examples: Sequence[Example], max_length: int) -> list[Example]:
        return mismatched_rows(examples, max_length) if self.needs_kl else []

    def prepare(self, step: Step, policy: Scorer, reference: Scorer) -> Scored:
        """The KL estimate is the mean log-ratio of the mismatched rows, so it takes a pass of its own."""
        kl = torch.zeros(()) if self.needs_kl else None
        if step.extra is not None:
            outputs = policy(step.extra)
            kl = (outputs - send(reference(step.extra), outputs.device)).sum((1, 2)).mean().clamp(min=0)
        known = super().prepare(step, policy, reference)
        return known if kl is None else replace(known, kl=kl.expand(len(step.keys)))

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        return losses_of(self.row_loss, _rows(scored), len(scored.outputs)).sum() / totals.rows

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


def mismatched_rows(examples: Sequence[Example], max_length: int) -> list[Example]:
    """Row i's prompt with row i - 1's answer. A lone row has no other to be joined to."""
    rows = []
    for index, asking in enumerate(examples if len(examples) > 1 else []):
        prompt = asking.sequences[0].tokens[: asking.prompt_length]
        (other,), answer = examples[index - 1].sequences, slice(examples[index - 1].prompt_length, None)
        tokens = np.concatenate([prompt, other.tokens[answer]])
        is_target = np.concatenate([np.zeros(len(prompt), bool), other.is_target[answer]])
        is_target[0] = False
        sequence = TokenSequence(tokens[:max_length], is_target[:max_length])
        rows.append(Example((sequence,), len(prompt), asking.label))
    return rows


def _rows(scored: Scored) -> UnpairedLogProbs:
    return UnpairedLogProbs(
        policy=scored.outputs[:, 0].sum(-1),
        reference=None if scored.reference is None else scored.reference[:, 0].sum(-1),
        counts=scored.target_counts[:, 0],
        desirable=scored.labels[:, 0] > 0,
        kl=scored.kl,
    )
