"""What a loss is handed: one dataclass of fp32 tensors, each [rows] unless noted. They may gain fields."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from nemo_lite.config.labels import ProblemType
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True, kw_only=True)
class TokenLogProbs:
    """The input of an SFT loss. Each field is [targets], for some of a step's target tokens."""

    policy: Tensor
    tokens: Tensor  # Their ids, int64.


@dataclass(frozen=True, kw_only=True)
class SampledLogProbs(TokenLogProbs):
    """The input of a GRPO loss, for some of the tokens that the model wrote."""

    old: Tensor  # Under the weights that wrote them, with no gradient.
    advantages: Tensor  # Each token has its completion's.
    reference: Tensor | None = None  # None unless the loss has a beta above 0, or needs_reference.

    @property
    def ratio(self) -> Tensor:
        return (self.policy - self.old).exp()


@dataclass(frozen=True, kw_only=True)
class PairLogProbs:
    """The input of a DPO loss. A log-probability is the sum over an answer's target tokens."""

    policy_chosen: Tensor
    policy_rejected: Tensor
    chosen_counts: Tensor
    rejected_counts: Tensor
    # None unless the loss has needs_reference.
    reference_chosen: Tensor | None = None
    reference_rejected: Tensor | None = None
    # The part of each sum from the tokens past the length of the pair's shorter answer.
    policy_chosen_tail: Tensor | float = 0.0
    policy_rejected_tail: Tensor | float = 0.0
    reference_chosen_tail: Tensor | float = 0.0
    reference_rejected_tail: Tensor | float = 0.0
    # The mean of `chosen_counts` over the global batch. It is None if these pairs are that whole batch.
    mean_chosen_count: float | None = None
    # The sum over the prompt's tokens after the first, if the loss has needs_prompt, and their mean count.
    policy_prompt: Tensor | float = 0.0
    mean_prompt_count: float = 0.0

    @property
    def chosen_log_ratio(self) -> Tensor:
        return self.policy_chosen - _required(self.reference_chosen)

    @property
    def rejected_log_ratio(self) -> Tensor:
        return self.policy_rejected - _required(self.reference_rejected)

    @property
    def chosen_nll(self) -> Tensor:
        """Scaled so that its mean over the global batch's pairs is the mean over their chosen tokens."""
        return -self.policy_chosen / (self.mean_chosen_count or self.chosen_counts.mean())

    @property
    def prompt_and_chosen_nll(self) -> Tensor:
        """As `chosen_nll`, over the prompts' tokens too."""
        count = (self.mean_chosen_count or self.chosen_counts.mean()) + self.mean_prompt_count
        return -(self.policy_prompt + self.policy_chosen) / count

    def with_tails_weighted(self, ld_alpha: float | None) -> "PairLogProbs":
        """LD-DPO (Liu et al. 2024, arXiv:2409.06411): the longer answer's extra tokens count for less."""
        if ld_alpha is None:
            return self
        changes: dict[str, Any] = {}
        for name in ("policy_chosen", "policy_rejected", "reference_chosen", "reference_rejected"):
            if (total := getattr(self, name)) is not None:
                tail = getattr(self, f"{name}_tail")
                changes |= {name: total - (1 - ld_alpha) * tail, f"{name}_tail": ld_alpha * tail}
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class UnpairedLogProbs:
    """The input of a KTO loss. A log-probability is the sum over an answer's target tokens."""

    policy: Tensor
    counts: Tensor
    desirable: Tensor  # bool
    # None unless the loss has needs_reference.
    reference: Tensor | None = None
    # The global batch's KL estimate, clamped at 0 and with no gradient. None unless the loss has needs_kl.
    kl: Tensor | None = None

    @property
    def log_ratio(self) -> Tensor:
        return self.policy - _required(self.reference)


@dataclass(frozen=True, kw_only=True)
class PairRewards:
    """A reward model's scores."""

    chosen: Tensor
    rejected: Tensor
    margin: Tensor  # It is 0 for a row that has no margin.


@dataclass(frozen=True, kw_only=True)
class LabelledOutputs:
    """A classifier's or regressor's outputs."""

    outputs: Tensor  # [rows, head width]
    labels: Tensor  # Class indices, int64 [rows], for a single label. Otherwise it is shaped as `outputs`.
    problem_type: ProblemType


def _required(reference: Tensor | None) -> Tensor:
    if reference is None:
        raise NemoLiteError("A loss that reads log-ratios must have needs_reference = True.")
    return reference
