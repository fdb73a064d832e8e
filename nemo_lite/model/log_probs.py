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
from nemo_lite.backends.torch_layers import capped
from nemo_lite.batching.targets import Targets, TokenGradient
from nemo_lite.model.factory import already_added


@dataclass(frozen=True)
class OutputLayer:
    backend: Backend
    size: int  # without the padding rows
    tp_group: Any
    chunk_logits: int
    cap: float | None = None  # If this is set, a logit x becomes cap · tanh(x / cap).
    bias: Any = None  # A parameter, for a model that neither TP nor GTP splits.

    def log_probs(
        self, hidden: Tensor, weight: Tensor, targets: Targets, known_gradient: TokenGradient | None
    ) -> tuple[Tensor, Tensor]:
        """The targets' log-probabilities [N], and whether each target is the likeliest token.

        The gradient of `hidden` [N, H] is this TP rank's part of a sum.

        Where a target's share of the loss depends on nothing but its own log-probability, `known_gradient`
        gives that gradient while the logits are at hand. Otherwise the backward pass computes them again.
        """
        gradient = known_gradient if torch.is_grad_enabled() else None
        return _LogProbs.apply(hidden, weight, self.bias, targets, self, gradient)

    def logits_function(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """For generation: hidden states [N, H] to the whole vocabulary's logits. GTP gathers only now."""
        local = _LocalWeight(weight, self).weight

        def logits(hidden: Tensor) -> Tensor:
            whole = gather_from_tensor_model_parallel_region(hidden @ local.T, group=self.tp_group)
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
    ) -> tuple[Tensor, Tensor]:
        layer = _LocalWeight(weight, vocabulary)
        columns = targets.tokens - layer.first_token
        target_logits, totals, largest = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        ctx.weight, ctx.vocabulary = weight, vocabulary
        ctx.grads = None if gradient is None else _Gradients(layer, hidden)
        for chunk, logits in layer.chunks(hidden):
            totals[chunk], largest[chunk], target_logits[chunk] = layer.normalize(logits, columns[chunk])
            if gradient is not None:
                upstream = gradient(
                    capped(target_logits[chunk], vocabulary.cap) - totals[chunk], targets[chunk]
                ).contiguous()
                ctx.grads.add(layer, chunk, logits, hidden[chunk], totals[chunk], columns[chunk], upstream)
        if gradient is None:
            ctx.save_for_backward(hidden, totals, columns)
        return capped(target_logits, vocabulary.cap) - totals, target_logits >= largest

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        weight, grads = ctx.weight, ctx.grads
        ctx.grads = None
        if grads is None:
            hidden, totals, columns = ctx.saved_tensors
            layer = _LocalWeight(weight, ctx.vocabulary)
            grads, upstream = _Gradients(layer, hidden), upstream.contiguous()
            for chunk, logits in layer.chunks(hidden):
                grads.add(layer, chunk, logits, hidden[chunk], totals[chunk], columns[chunk], upstream[chunk])
        if is_gtp_param(weight) and weight.requires_grad:
            # This runs once a micro-batch, also with no targets, or its peers would hang.
            weight.wgrad_reduce_scatter(grads.weight)
            return grads.hidden, *[None] * 5
        bias = ctx.vocabulary.bias
        return grads.hidden, already_added(weight), None if bias is None else already_added(bias), *[None] * 3


class _LocalWeight:
    def __init__(self, parameter: Any, vocabulary: OutputLayer) -> None:
        self.cap, self.bias = vocabulary.cap, vocabulary.bias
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
            logits = torch.mm(rows, self.weight.T, out=buffer[: len(rows)])
            yield slice(start, start + size), logits if self.bias is None else logits.add_(self.bias.data)

    def normalize(self, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-sum-exp over the whole vocabulary, and the largest and the targets' uncapped logits."""
        is_here = (columns >= 0) & (columns < self.real)
        target_logits = logits.gather(1, (columns * is_here)[:, None])[:, 0].float() * is_here
        total, largest = self.backend.log_sum_exp(logits, self.real, self.cap)
        if self.tp_group.size() == 1:
            return total, largest, target_logits
        shares = total.new_zeros(self.tp_group.size(), 3, len(total))
        shares[self.tp_group.rank()] = torch.stack([total, largest, target_logits])
        dist.all_reduce(shares, group=self.tp_group)
        return shares[:, 0].logsumexp(0), shares[:, 1].amax(0), shares[:, 2].sum(0)


class _Gradients:
    def __init__(self, layer: _LocalWeight, hidden: Tensor) -> None:
        self.hidden = torch.empty_like(hidden)
        self.weight: Tensor | None = None
        if layer.parameter.requires_grad and is_gtp_param(layer.parameter):
            self.weight = torch.zeros_like(layer.weight, dtype=torch.float32)
        elif layer.parameter.requires_grad:
            self.weight = layer.parameter.main_grad

    def add(
        self, layer: _LocalWeight, chunk: slice, logits: Tensor, hidden: Tensor, *per_target: Tensor
    ) -> None:
        totals, columns, gradients = per_target
        logit_grads = layer.backend.logit_gradients(logits, layer.real, totals, columns, gradients, layer.cap)
        if layer.bias is not None and layer.bias.requires_grad:
            layer.bias.main_grad += logit_grads.sum(0, dtype=torch.float32)
        torch.mm(logit_grads, layer.weight, out=self.hidden[chunk])
        if self.weight is not None:
            layer.backend.add_weight_gradient(self.weight, logit_grads, hidden)
