"""GRPO: a weighted sum of a policy loss over the tokens that the model wrote.

The step's divisor is known once its completions are, so it travels in each target's weight.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from nemo_lite.batching.step import Step
from nemo_lite.batching.targets import Targets, TokenGradient, TokenTerms
from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import GRPO
from nemo_lite.data.example import Example
from nemo_lite.losses import SampledLogProbs
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks.base import Scored, Task, Totals, losses_of, number_option, slopes_of
from nemo_lite.tasks.build_loss import build_loss

# The columns of a target's values. The last three are log-probabilities, and NaN where they are not known:
# the sampler's, the trainer's under the sampler's weights, and the reference model's.
ADVANTAGE, SAMPLER, OLD, REFERENCE = range(4)
VALUE_WIDTH = 4
_NORMALIZERS = ("tokens", "completions", "constant")


class GRPOTask(Task):
    spec = GRPO

    def __init__(self, loss: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.policy_loss, self.beta = loss, number_option(loss, "beta", 0.0)
        self.needs_token_reference = bool(self.beta or getattr(loss, "needs_reference", False))
        self._per_completion: bool = getattr(loss, "per_completion", False)
        self._normalizer = getattr(loss, "normalizer", "tokens")
        self._generate, self._cap = settings.generate, settings.task.sampler_correction
        if self._normalizer not in _NORMALIZERS:
            raise NemoLiteError(
                f"The normalizer of the loss {type(loss).__name__} must be one of {', '.join(_NORMALIZERS)}."
            )
        self.skips_ties = not (settings.model.router_aux_loss_coef or self._learns_from_ties())

    @classmethod
    def build(cls, settings: Settings, label_space: LabelSpace | None) -> Task:
        return cls(build_loss(settings), settings)

    def _learns_from_ties(self) -> bool:
        """A loss of the user's own need not vanish with the advantage, so it is tried."""
        policy = torch.linspace(-9, 0, 8, requires_grad=True)
        values = torch.stack([0 * policy, policy - 0.1, policy.flip(0), policy / 2], 1).detach()
        with torch.enable_grad():
            terms = self._terms(self._inputs(policy, torch.arange(8), values), values)
            return bool(terms.any() or slopes_of(terms.sum(), policy).any())

    def token_weights(self, counts: np.ndarray) -> np.ndarray:
        """From the trained tokens of each of a step's completions, the weight of one of its tokens."""
        divisors = {
            "tokens": np.full(len(counts), counts.sum()),
            "completions": counts * len(counts),
            "constant": np.full(len(counts), len(counts) * self._generate.max_new_tokens),
        }
        return 1 / divisors[self._normalizer].clip(min=1)

    @property
    def terms(self) -> TokenTerms:
        width, columns = (
            (4, self._sums_for_completions) if self._per_completion else (1, self._weighted_terms)
        )
        temperature = self._generate.temperature
        return TokenTerms(width, columns, False, temperature, VALUE_WIDTH, keeps_log_probs=True)

    def token_gradient(self, totals: Totals) -> TokenGradient | None:
        @torch.enable_grad()
        def gradient(log_probs: Tensor, targets: Targets) -> Tensor:
            return slopes_of(self._weighted_terms(log_probs.requires_grad_(), None, targets).sum(), log_probs)

        return None if self._per_completion else gradient

    def _inputs(self, policy: Tensor, tokens: Tensor, values: Tensor) -> SampledLogProbs:
        """In a generation's first step the weights are still the sampler's, so no pass is spent on `old`."""
        old = values[:, OLD].where(~values[:, OLD].isnan(), policy.detach())
        reference = values[:, REFERENCE] if self.needs_token_reference else None
        return SampledLogProbs(
            policy=policy, tokens=tokens, old=old, advantages=values[:, ADVANTAGE], reference=reference
        )

    def _corrections(self, inputs: SampledLogProbs, values: Tensor) -> Tensor:
        if self._cap is None:
            return torch.ones_like(inputs.old)
        return (inputs.old - values[:, SAMPLER]).nan_to_num().exp().clamp(max=self._cap)

    def _penalties(self, inputs: SampledLogProbs) -> Tensor:
        return self.beta * _kl(inputs) if self.beta else torch.zeros_like(inputs.old)

    def _terms(self, inputs: SampledLogProbs, values: Tensor) -> Tensor:
        terms = losses_of(self.policy_loss, inputs, len(values), "token")
        return terms * self._corrections(inputs, values) + self._penalties(inputs)

    def _weighted_terms(self, log_probs: Tensor, _is_hit: Tensor | None, targets: Targets) -> Tensor:
        inputs = self._inputs(log_probs, targets.tokens, targets.values)
        return (self._terms(inputs, targets.values) * targets.weights)[:, None]

    def _sums_for_completions(self, log_probs: Tensor, _is_hit: Tensor, targets: Targets) -> Tensor:
        """A completion's tokens may lie on several ranks, so its ratio is formed only from their sums."""
        inputs = self._inputs(log_probs, targets.tokens, targets.values)
        weighted = (self._penalties(inputs), self._corrections(inputs, targets.values))
        plain = inputs.policy - inputs.old, inputs.advantages
        return torch.stack([*(each * targets.weights for each in weighted), *plain], 1)

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        sums = scored.outputs[:, 0]
        if not self._per_completion:
            return sums.sum()
        completions = _as_tokens(*(sums[:, 2:] / scored.target_counts).unbind(1))
        return (sums[:, 0] + sums[:, 1] * self.policy_loss(completions)).sum()

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        return {}

    def token_metrics(self, step: Step, log_probs: Tensor, counts: Sequence[int]) -> dict[str, float]:
        """Under TRL's names. `counts` are those that `token_weights` was given.

        A token that needed no pass cannot have been clipped, and is left out of the other metrics.
        """
        inputs = self._inputs(log_probs, torch.zeros(len(log_probs), dtype=torch.long), step.values)
        gaps = inputs.old - step.values[:, SAMPLER]
        ratios = gaps.exp().clamp(max=self._cap or torch.inf)
        metrics = {"kl": _kl(inputs).mean()} if self.needs_token_reference else {}
        if len(log_probs):
            metrics |= {
                "sampling/sampling_logp_difference/mean": gaps.abs().mean(),
                "sampling/sampling_logp_difference/max": gaps.abs().max(),
                "sampling/importance_sampling_ratio/min": ratios.min(),
                "sampling/importance_sampling_ratio/mean": ratios.mean(),
                "sampling/importance_sampling_ratio/max": ratios.max(),
            }
        if self._per_completion and len(log_probs):
            pairs, lengths = (
                torch.stack([inputs.policy - inputs.old, inputs.advantages], 1),
                step.target_counts,
            )
            inputs = _as_tokens(*torch.segment_reduce(pairs, "mean", lengths=lengths[:, 0].long()).T)
        total = max(len(counts) if self._per_completion else sum(counts), 1)
        for name, is_clipped in getattr(self.policy_loss, "clipped", lambda _: {})(inputs).items():
            metrics[name] = is_clipped.sum() / total
        return {name: value.item() for name, value in metrics.items() if value.isfinite()}


def with_log_probs(examples: Sequence[Example], column: int, log_probs: Tensor) -> list[Example]:
    """The examples with one column of their values filled in, from a pass over all their targets."""
    filled, rest = [], log_probs.cpu().numpy()
    for example in examples:
        (sequence,) = example.sequences
        assert sequence.values is not None
        values = sequence.values.copy()
        values[:, column], rest = np.split(rest, [len(values)])
        filled.append(replace(example, sequences=(replace(sequence, values=values),)))
    return filled


def _kl(inputs: SampledLogProbs) -> Tensor:
    """Schulman's estimator. The ratio makes its gradient unbiased, as in DeepSeek-V3.2."""
    assert inputs.reference is not None
    gap = inputs.reference - inputs.policy
    return (gap.expm1() - gap) * inputs.ratio


def _as_tokens(mean_log_ratios: Tensor, advantages: Tensor) -> SampledLogProbs:
    """Each completion as one token, whose ratio is the geometric mean of its tokens'."""
    zeros = torch.zeros_like(advantages)
    return SampledLogProbs(policy=mean_log_ratios, tokens=zeros.long(), old=zeros, advantages=advantages)
