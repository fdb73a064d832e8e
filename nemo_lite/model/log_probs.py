"""Target tokens' log-probabilities without the logits: the output layer runs on a chunk at a time.

Shapes: N targets, H hidden size, V this TP rank's share of the padded vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.tensor_parallel.gtp_api import is_gtp_param
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.backends.runtime import chunk_rows
from nemo_lite.backends.torch_decoding import linear
from nemo_lite.backends.torch_layers import capped
from nemo_lite.batching.targets import Targets, TokenGradient
from nemo_lite.model.linear import already_added


@dataclass(frozen=True)
class OutputLayer:
    backend: Backend
    size: int  # without the padding rows
    tp_group: Any
    chunk_logits: int
    cap: float | None = None  # If this is set, a logit x becomes cap · tanh(x / cap).
    bias: Any = None  # A parameter, for a model that neither TP nor GTP splits.
    temperature: float = 1.0  # It divides the logits, after the cap.

    def log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Targets,
        known_gradient: TokenGradient | None,
        teacher: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """The targets' log-probabilities [N], and whether each target is the likeliest token.

        The gradient of `hidden` [N, H] is this TP rank's part of a sum.

        Where a target's share of the loss depends on nothing but its own log-probability, `known_gradient`
        gives that gradient while the logits are at hand. Otherwise the backward pass computes them again.

        A `teacher`, of `model/divergence.py`, puts its own measure in the place of the log-probabilities.
        """
        gradient = known_gradient if torch.is_grad_enabled() else None
        return _LogProbs.apply(hidden, weight, self.bias, targets, self, gradient, teacher)

    def logits_function(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """For generation: hidden states [N, H] to the whole vocabulary's logits. GTP gathers only now."""
        local = LocalWeight(weight, self).weight

        def logits(hidden: Tensor) -> Tensor:
            whole = gather_from_tensor_model_parallel_region(linear(hidden, local), group=self.tp_group)
            return capped(whole[:, : self.size].float(), self.cap) if self.cap else whole[:, : self.size]

        return logits


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Any,
        _bias: Any,
        targets: Targets,
        vocabulary: OutputLayer,
        gradient: TokenGradient | None,
        teacher: Any,
    ) -> tuple[Tensor, Tensor]:
        layer = LocalWeight(weight, vocabulary)
        measure = teacher or _Likelihood(targets.tokens - layer.first_token)
        values, is_hit = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        ctx.weight, ctx.vocabulary, ctx.measure = weight, vocabulary, measure
        ctx.grads = None if gradient is None else _Gradients(layer, hidden)
        for chunk, logits in layer.chunks(hidden):
            values[chunk], is_hit[chunk] = measure.values(layer, chunk, logits)
            if gradient is not None:
                upstream = gradient(values[chunk].clone(), targets[chunk])
                ctx.grads.add(layer, chunk, logits, hidden[chunk], measure, upstream)
        if teacher is not None:
            teacher.release()
        if gradient is None:
            ctx.save_for_backward(hidden)
        return values, is_hit.bool()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        weight, grads = ctx.weight, ctx.grads
        ctx.grads = None
        if grads is None:
            (hidden,), layer = ctx.saved_tensors, LocalWeight(weight, ctx.vocabulary)
            grads = _Gradients(layer, hidden)
            for chunk, logits in layer.chunks(hidden):
                grads.add(layer, chunk, logits, hidden[chunk], ctx.measure, upstream[chunk])
        if is_gtp_param(weight) and weight.requires_grad:
            # This runs once a micro-batch, also with no targets, or its peers would hang.
            weight.wgrad_reduce_scatter(grads.weight)
            return grads.hidden, *[None] * 6
        bias = ctx.vocabulary.bias
        return grads.hidden, already_added(weight), None if bias is None else already_added(bias), *[None] * 4


class LocalWeight:
    def __init__(self, parameter: Any, vocabulary: OutputLayer) -> None:
        # The product divides by the temperature, so the cap that follows it is divided too.
        self.bias, self.scale = vocabulary.bias, 1 / vocabulary.temperature
        self.cap = vocabulary.cap and vocabulary.cap * self.scale
        # The layer is never called, so the hook that would gather its parameters never runs.
        ensure_params_ready([parameter] if self.bias is None else [parameter, self.bias])
        self.parameter, self.backend, self.tp_group = parameter, vocabulary.backend, vocabulary.tp_group
        self.weight = parameter.data
        if is_gtp_param(parameter):
            self.weight = self.weight.new_empty(len(parameter) * parameter.group.size(), parameter.shape[1])
            dist.all_gather_into_tensor(self.weight, parameter.data, group=parameter.group)
        self.chunk_rows = chunk_rows(vocabulary.chunk_logits, len(self.weight))
        self.first_token = self.tp_group.rank() * len(self.weight)
        self.real = min(max(vocabulary.size - self.first_token, 0), len(self.weight))

    def chunks(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The chunks' logits take turns in one buffer."""
        size = self.chunk_rows
        buffer = hidden.new_empty(min(size, len(hidden)), len(self.weight))
        for start in range(0, len(hidden), size):
            rows = hidden[start : start + size]
            yield slice(start, start + size), self.logits(rows, buffer[: len(rows)])

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        out.addmm_(hidden, self.weight.T, beta=0, alpha=self.scale)
        return out if self.bias is None else out.add_(self.bias.data, alpha=self.scale)

    def of_all_ranks(self, values: Tensor) -> Tensor:
        """Each TP rank's values, along a new first dimension."""
        if self.tp_group.size() == 1:
            return values[None]
        shares = values.new_zeros(self.tp_group.size(), *values.shape)
        shares[self.tp_group.rank()] = values
        dist.all_reduce(shares, group=self.tp_group)
        return shares


class _Likelihood:
    """A measure turns a chunk of logits into one value for each target, and knows that value's gradient."""

    def __init__(self, columns: Tensor) -> None:
        self._columns, self._totals = columns, torch.empty_like(columns, dtype=torch.float32)

    def values(self, layer: LocalWeight, chunk: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        columns = self._columns[chunk]
        is_here = (columns >= 0) & (columns < layer.real)
        own = logits.gather(1, (columns * is_here)[:, None])[:, 0].float() * is_here
        total, largest = layer.backend.log_sum_exp(logits, layer.real, layer.cap)
        if layer.tp_group.size() > 1:
            shares = layer.of_all_ranks(torch.stack([total, largest, own]))
            total, largest, own = shares[:, 0].logsumexp(0), shares[:, 1].amax(0), shares[:, 2].sum(0)
        self._totals[chunk] = total
        return capped(own, layer.cap) - total, own >= largest

    def logit_gradients(self, layer: LocalWeight, chunk: slice, logits: Tensor, upstream: Tensor) -> Tensor:
        totals, columns = self._totals[chunk], self._columns[chunk]
        return layer.backend.logit_gradients(logits, layer.real, totals, columns, upstream, layer.cap)


class _Gradients:
    def __init__(self, layer: LocalWeight, hidden: Tensor) -> None:
        self.hidden = torch.empty_like(hidden)
        self.weight: Tensor | None = None
        if layer.parameter.requires_grad and is_gtp_param(layer.parameter):
            self.weight = torch.zeros_like(layer.weight, dtype=torch.float32)
        elif layer.parameter.requires_grad:
            self.weight = layer.parameter.main_grad

    def add(
        self, layer: LocalWeight, chunk: slice, logits: Tensor, hidden: Tensor, measure: Any, upstream: Tensor
    ) -> None:
        logit_grads = measure.logit_gradients(layer, chunk, logits, upstream * layer.scale)
        if layer.bias is not None and layer.bias.requires_grad:
            layer.bias.main_grad += logit_grads.sum(0, dtype=torch.float32)
        torch.mm(logit_grads, layer.weight, out=self.hidden[chunk])
        if self.weight is not None:
            layer.backend.add_weight_gradient(self.weight, logit_grads, hidden)
