"""What the trainer hands a task, and what it asks of one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nemo_lite.batching.step import Step
from nemo_lite.batching.targets import TokenGradient, TokenTerms, log_prob_sums
from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import TaskSpec
from nemo_lite.data.example import Example
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks.build_loss import build_loss

Scorer = Callable[[Step], Tensor]  # It gives every row's outputs under some model, with no gradient.


@dataclass  # It is not frozen, as Lightning's predict loop copies it field by field.
class Scored:
    """The numbers of some rows, maybe none: a micro-batch, or for metrics a step or a validation set."""

    # fp32 [rows, sequences, width]; sequences is 2 for a pair (chosen, rejected), else 1.
    # The last dimension holds a head's outputs, or else the sums of the task's token terms.
    outputs: Tensor
    reference: Tensor | None  # The same under the reference model, if the task needs it.
    target_counts: Tensor  # fp32 [rows, sequences]
    labels: Tensor  # fp32 [rows, label width], see Example.label
    kl: Tensor | None  # [rows]: the clamped KL estimate of each row's global batch, if the task needs it
    prompt_counts: Tensor | None = None  # fp32 [rows]: the prompt's tokens after the first
    weights: Tensor | None = None  # fp32 [rows]: see Step.weights. Without it, each target weighs 1.

    @property
    def totals(self) -> "Totals":
        prompts = 0 if self.prompt_counts is None else int(self.prompt_counts.double().sum())
        counts = self.target_counts[:, 0].double()
        weight = (counts if self.weights is None else self.weights.double()).sum().item()
        return Totals(len(counts), int(counts.sum()), prompts, weight)

    @classmethod
    def without_outputs(cls, step: Step) -> "Scored":
        nothing = torch.empty(len(step.keys), 0)
        return cls(nothing, None, step.target_counts, step.labels, None, step.prompt_counts, step.weights)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scored":
        fields: list[Any] = [None if field is None else change(field) for field in vars(self).values()]
        return Scored(*fields)

    @staticmethod
    def join(parts: Sequence["Scored"]) -> "Scored":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        fields: list[Any] = [None if column[0] is None else torch.cat(column) for column in columns]
        return Scored(*fields)


@dataclass(frozen=True)
class Totals:
    """The counts of a global batch or a whole validation set, known before any forward pass."""

    rows: int
    first_targets: int  # The targets in each row's first sequence, which in a pair is the chosen one.
    prompt_targets: int
    weight: float  # The sum of the first targets' weights.


class Task(nn.Module):
    spec: ClassVar[TaskSpec]
    needs_reference: bool = False
    needs_token_reference: bool = False  # Whether it reads the reference's number for each token.
    needs_kl: bool = False
    needs_prompt: bool = False

    @classmethod
    def build(cls, settings: Settings, label_space: LabelSpace | None) -> "Task":
        return cls(build_loss(settings))

    @property
    def has_head(self) -> bool:
        return self.spec.has_head

    @property
    def terms(self) -> TokenTerms:
        return log_prob_sums(self.needs_prompt)

    def extra_rows(self, examples: Sequence[Example], max_length: int) -> list[Example]:
        """Rows that the task derives from a step's own, for `prepare` to score."""
        return []

    def prepare(self, step: Step, policy: Scorer, reference: Scorer) -> Scored:
        """All that the loss reads of a step's rows, except their outputs."""
        known = Scored.without_outputs(step)
        return replace(known, reference=reference(step)) if self.needs_reference else known

    def loss(self, scored: Scored, totals: Totals) -> Tensor:
        """These rows' share of the step's loss; the shares add up to it. It never makes the host wait."""
        if len(scored.outputs) == 0:
            # A filler's zero stays in the graph, so that its backward pass joins the collectives.
            return scored.outputs.sum()
        return self._loss(scored, totals)

    def metrics(self, scored: Scored) -> dict[str, float]:
        """The metrics of all these rows, which are on the CPU. One that is undefined is left out."""
        if len(scored.outputs) == 0:
            return {}
        values = {name: value.item() for name, value in self._metrics(scored).items()}
        return {name: value for name, value in values.items() if math.isfinite(value)}

    def token_gradient(self, totals: Totals) -> TokenGradient | None:
        """A task whose loss is a sum over the targets gives its gradient here, which saves a pass."""
        return None

    def predict(self, outputs: Tensor) -> list[dict[str, Any]]:
        """A JSON-ready `prediction` and `scores` for each row of a head's outputs."""
        raise NemoLiteError("Only a reward model or a classifier has a head to predict with.")

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        raise NotImplementedError

    def _metrics(self, scored: Scored) -> Mapping[str, Tensor]:
        raise NotImplementedError


def losses_of(loss: nn.Module, inputs: object, count: int, each: str = "pair or row") -> Tensor:
    """Call a loss, which may be a user's. One that reduces would depend on the micro-batch size."""
    losses = loss(inputs)
    if not isinstance(losses, Tensor) or losses.shape != (count,):
        found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise NemoLiteError(
            f"The loss {type(loss).__name__} returned {found}. It must return one loss for each {each}, "
            f"here a tensor of shape [{count}]; the task takes the mean."
        )
    return losses


def slopes_of(total: Tensor, log_probs: Tensor) -> Tensor:
    return torch.autograd.grad(total, log_probs)[0]


def declared_need(loss: nn.Module, name: str) -> bool:
    need = getattr(loss, name, None)
    if not isinstance(need, bool):
        raise NemoLiteError(f"The loss {type(loss).__name__} must have the attribute {name}, True or False.")
    return need


def number_option(loss: nn.Module, name: str, default: float) -> float:
    """A loss's own option, read once so that metrics never have to call the loss."""
    value = getattr(loss, name, None)
    return value if isinstance(value, int | float) else default


def pair_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {
        "accuracy": (chosen > rejected).double().mean(),
        "reward_chosen": chosen.mean(),
        "reward_rejected": rejected.mean(),
        "reward_margin": (chosen - rejected).mean(),
    }
