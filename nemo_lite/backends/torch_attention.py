"""Attention from torch's own kernels. None of them needs memory that grows with the length squared."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from nemo_lite.backends.base import AttentionKernel
from nemo_lite.backends.runtime import LEAST_QUERY_BLOCK, SINK_COLUMNS
from nemo_lite.batching.micro_batch import AttentionSpans

LARGEST_FLASH_HEAD = 256


def gather_keys(key: Tensor, value: Tensor, spans: AttentionSpans, cp_group: Any) -> tuple[Tensor, Tensor]:
    """Under CP every rank's queries read other ranks' keys, so the backward pass is a reduce-scatter."""
    if cp_group.size() == 1:
        return key, value
    both = gather_from_sequence_parallel_region(torch.cat([key, value], 2), group=cp_group)
    return both.index_select(0, spans.key_index).split([key.shape[2], value.shape[2]], 2)


def _of_one_size(*heads: Tensor) -> list[Tensor]:
    """torch's fused kernels need values as wide as the keys. Columns of zeros change no result."""
    size = max(each.shape[-1] for each in heads)
    return [each if each.shape[-1] == size else F.pad(each, (0, size - each.shape[-1])) for each in heads]


class FlashAttention(AttentionKernel):
    label, traits = "torch FlashAttention-2", {"scale", "window", "has_sinks"}

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans, sinks: Tensor | None = None
    ) -> Tensor:
        key, value = gather_keys(key, value, spans, self.cp_group)
        sizes = spans.query_bounds, spans.key_bounds, spans.longest_slot, spans.longest_slot
        window = {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}
        context = _Flash.apply(*_of_one_size(query, key, value), sinks, sizes, window | {"scale": self.scale})
        return (context if context.shape[2] == value.shape[2] else context[..., : value.shape[2]]).flatten(1)


class _Flash(torch.autograd.Function):
    """A sink only adds a term to each softmax's total.

    The backward kernel rebuilds the weights from those totals, so it is right as it is once they include it.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Any, sizes: Any, options: dict[str, Any]
    ) -> Tensor:
        context, totals, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *sizes, 0.0, True, False, **options
        )
        if sinks is not None:
            sinks = sinks.float()[:, None]  # The totals are logarithms, [heads, T].
            context *= (totals - sinks).sigmoid().T[..., None]
            totals = torch.logaddexp(totals, sinks)
        ctx.sizes, ctx.options = sizes, options
        ctx.save_for_backward(sinks, query, key, value, context, totals, *random_state)
        return context

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (sinks, *inputs, context, totals, seed, offset), grad = ctx.saved_tensors, grad.contiguous()
        grads = torch.ops.aten._flash_attention_backward(
            grad, *inputs, context, totals, *ctx.sizes, 0.0, True, seed, offset, **ctx.options
        )
        for_sinks = None
        if ctx.needs_input_grad[3]:
            slopes = (grad * context).sum(2, dtype=torch.float32).T
            for_sinks = -((sinks - totals).exp() * slopes).sum(1).to(grad.dtype)
        return *grads, for_sinks, None, None


class PlainAttention(AttentionKernel):
    label, traits = "torch SDPA", {"scale", "window", "has_sinks"}

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans, sinks: Tensor | None = None
    ) -> Tensor:
        key, value = gather_keys(key, value, spans, self.cp_group)
        if spans.padded_rows and spans.key_index is None:
            query, key, value = (x.unflatten(0, (spans.padded_rows, -1)) for x in (query, key, value))
            return self._attend(query, key, value, sinks)
        queries, keys = zip(*spans.lengths, strict=True)
        parts = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([self._attend(q[None], k[None], v[None], sinks) for q, k, v in parts])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """[rows, length, heads, d] in, [rows · length, heads · d] out."""
        queries, earlier = query.shape[1], key.shape[1] - query.shape[1]
        if self.window is None:
            return self._block(query, key, value, sinks).flatten(0, 1)
        # A window needs a mask. Each block of queries gets only the keys that it sees, so masks are small.
        block, parts = max(self.window, LEAST_QUERY_BLOCK), []
        for start, stop in pairwise([*range(0, queries, block), queries]):
            seen = slice(max(start + earlier - self.window + 1, 0), stop + earlier)
            parts.append(self._block(query[:, start:stop], key[:, seen], value[:, seen], sinks))
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(0, 1)

    def _block(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        (_, queries, heads, _), keys, size, mask = query.shape, key.shape[1], value.shape[3], None
        query, key, value = _of_one_size(query, key, value)
        # The heads are repeated by hand, because enable_gqa sends fp32 on a GPU to a quadratic kernel.
        key, value = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (key, value))
        if sinks is not None:
            query, key, value = _with_sink_key(query, key, value, sinks / self.scale)
        if self.window is not None:
            mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            mask = F.pad(mask.triu(keys - queries - self.window + 1), (key.shape[1] - keys, 0), value=True)
        elif idle := key.shape[1] - queries:
            # SDPA's causal form lines up the first query with the first key, so idle queries go in front.
            query = F.pad(query, (0, 0, 0, 0, idle, 0))
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        context = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=self.scale
        )
        return context.transpose(1, 2)[:, -queries:, :, :size].flatten(2)


def _with_sink_key(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """The sink becomes a first key with no value. Its score comes from a new column of the heads."""
    size = query.shape[3]
    key, value = (F.pad(x, (0, SINK_COLUMNS, 0, 0, 1, 0)) for x in (key, value))
    key[:, 0, :, size] = scores
    return F.pad(query, (0, SINK_COLUMNS), value=1.0), key, value
