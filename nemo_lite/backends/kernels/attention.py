"""Causal attention for packs of sequences, by the method of FlashAttention-2 (arXiv 2307.08691).

cuDNN's products are faster, but it also clears its results, sums the queries' gradient in an fp32 copy, and
writes the keys' once for each query head. On short sequences that is a quarter of its time. Here each result
is written once, by one program, so the order of additions is fixed too.

The query heads that share a key-value head lie as rows of one matrix: row r is head r % PER_GROUP of token
r // PER_GROUP. Scores are in bits, as exp2 is what the GPU computes.

A block's sides must be powers of two. Latent attention's queries and keys have EXTRA columns beyond the SIZE
of its values, so those columns are blocks of their own, and nothing is padded.

A kernel that walks over keys and values gets them as tensor descriptors, so that the GPU's copy engine
fetches them. The descriptors are ragged: past the span's end they give zeros. A mask could not hide what lies
there, because a weight of zero times another row's NaN is NaN.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from nemo_lite.backends import long_spans
from nemo_lite.backends.base import AttentionKernel
from nemo_lite.backends.kernels.tiles import fitted, has_copy_engine
from nemo_lite.backends.torch_attention import gather_keys
from nemo_lite.batching.micro_batch import AttentionSpans, send
from nemo_lite.families.layers import Attention
from nemo_lite.support.numbers import round_up

_LOG2_E = tl.constexpr(math.log2(math.e))
_CUDNN_SIZES = 64, 128, 192  # With these heads, long spans go to cuDNN.
# By head size, the fastest settings on an H100 for `_attend`, `_query_gradient` and `_key_gradients`. TILE is
# how many rows or keys one program owns, and STEP how far its loop advances.
TILES: dict[int, list[dict[str, int]]] = {
    64: [
        {"TILE": 64, "STEP": 64, "num_stages": 2},
        {"TILE": 64, "STEP": 64, "num_stages": 2, "maxnreg": 128},
        {"TILE": 64, "STEP": 32, "num_stages": 3},
    ],
    128: [
        {"TILE": 64, "STEP": 32, "num_stages": 3},
        {"TILE": 64, "STEP": 32, "num_stages": 2},
        {"TILE": 64, "STEP": 32, "num_stages": 3},
    ],
    192: [
        {"TILE": 64, "STEP": 64, "num_stages": 2},
        {"TILE": 64, "STEP": 32, "num_stages": 3},
        {"TILE": 64, "STEP": 32, "num_stages": 3},
    ],
    512: [
        {"TILE": 64, "STEP": 32, "num_stages": 2, "num_warps": 8},
        {"TILE": 32, "STEP": 16, "num_stages": 2},
        {"TILE": 32, "STEP": 32, "num_stages": 2, "num_warps": 8},
    ],
}


@triton.jit
def _my_tile(tiles, GROUPS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's key-value head, and its line of `_list_tiles`."""
    line = tiles + tl.program_id(0) // GROUPS * 5
    first_query, first_key = tl.load(line).to(tl.int64), tl.load(line + 1)
    queries, keys, start = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
    return tl.program_id(0) % GROUPS, first_query, first_key, queries, keys, start


@triton.jit
def _heads(row, GROUPS: tl.constexpr, PER_GROUP: tl.constexpr):  # type: ignore[no-untyped-def]
    """[rows, 1]: each row's head, counted from the first of this span and group. For keys, PER_GROUP is 1."""
    return (row // PER_GROUP * GROUPS * PER_GROUP + row % PER_GROUP)[:, None]


@triton.jit
def _places(first, heads, SIZE: tl.constexpr, EXTRA: tl.constexpr):  # type: ignore[no-untyped-def]
    """The places of those heads' first SIZE columns, where `first` heads come before them."""
    return first * (SIZE + EXTRA) + (heads * (SIZE + EXTRA) + tl.arange(0, SIZE)[None, :])


@triton.jit
def _extra_places(first, heads, SIZE: tl.constexpr, EXTRA: tl.constexpr):  # type: ignore[no-untyped-def]
    return first * (SIZE + EXTRA) + (heads * (SIZE + EXTRA) + tl.arange(SIZE, SIZE + EXTRA)[None, :])


@triton.jit
def _rows(start, queries, keys, PER_GROUP: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile's rows, which of them lie inside the span, and the last key that each sees."""
    row = start + tl.arange(0, TILE)
    return row, row < queries * PER_GROUP, row // PER_GROUP + keys - queries


@triton.jit
def _keys_seen(  # type: ignore[no-untyped-def]
    start, queries, keys, PER_GROUP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr
):
    """All rows of a tile see the keys before `edge`, so only those from there to `end` need a mask."""
    edge = (start // PER_GROUP + keys - queries + 1) // STEP * STEP
    end = tl.minimum((start + TILE - 1) // PER_GROUP + keys - queries + 1, keys)
    return edge, end


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    query, key, extra_key, value, context, totals, tiles, group_stride, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, EXTRA: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    to_bits: tl.constexpr = SCALE * _LOG2_E
    group, first_query, first_key, queries, keys, start = _my_tile(tiles, GROUPS)
    row, is_real, last_seen = _rows(start, queries, keys, PER_GROUP, TILE)
    before, heads = (first_query * GROUPS + group) * PER_GROUP, _heads(row, GROUPS, PER_GROUP)
    at, at_value = _places(before, heads, SIZE, EXTRA), _places(before, heads, SIZE, 0)
    q = tl.load(query + at, is_real[:, None], 0.0)
    if EXTRA:
        extra_q = tl.load(query + _extra_places(before, heads, SIZE, EXTRA), is_real[:, None], 0.0)

    largest, total = tl.full([TILE], -float("inf"), tl.float32), tl.full([TILE], 0.0, tl.float32)
    result = tl.full([TILE, SIZE], 0.0, tl.float32)
    edge, end = _keys_seen(start, queries, keys, PER_GROUP, TILE, STEP)
    for first in range(0, end, STEP):
        k = load_ragged(key, first_key, keys, [first, group * (SIZE + EXTRA)])
        v = load_ragged(value, first_key, keys, [first, group * SIZE])
        scores = tl.dot(q, tl.trans(k))
        if EXTRA:
            extra_k = load_ragged(extra_key, first_key, keys, [first, group * (SIZE + EXTRA) + SIZE])
            scores = tl.dot(extra_q, tl.trans(extra_k), scores)
        if first >= edge:
            is_seen = tl.arange(0, STEP)[None, :] <= (last_seen - first)[:, None]
            scores = tl.where(is_seen, scores, -float("inf"))
        larger = tl.maximum(largest, tl.max(scores, 1) * to_bits)
        weights, shrink = tl.exp2(scores * to_bits - larger[:, None]), tl.exp2(largest - larger)
        total = total * shrink + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None])
        largest = larger
    tl.store(context + at_value, result * (1 / total)[:, None], is_real[:, None])
    tl.store(totals + group * group_stride + first_query * PER_GROUP + row, largest + tl.log2(total), is_real)


@triton.jit
def _query_gradient(  # type: ignore[no-untyped-def]
    query, key, extra_key, value, context, totals, grad, means, grad_query,
    tiles, group_stride, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, EXTRA: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A score's gradient is weight · (slope - the row's mean slope), where a slope is grad · value."""
    group, first_query, first_key, queries, keys, start = _my_tile(tiles, GROUPS)
    row, is_real, last_seen = _rows(start, queries, keys, PER_GROUP, TILE)
    before, heads = (first_query * GROUPS + group) * PER_GROUP, _heads(row, GROUPS, PER_GROUP)
    at, at_value = _places(before, heads, SIZE, EXTRA), _places(before, heads, SIZE, 0)
    q, upstream = tl.load(query + at, is_real[:, None], 0.0), tl.load(grad + at_value, is_real[:, None], 0.0)
    mixed = tl.load(context + at_value, is_real[:, None], 0.0)
    mean = tl.sum(upstream.to(tl.float32) * mixed.to(tl.float32), 1)
    number = group * group_stride + first_query * PER_GROUP + row
    total = tl.load(totals + number, is_real, 0.0)
    tl.store(means + number, mean, is_real)  # for `_key_gradients`

    result = tl.full([TILE, SIZE], 0.0, tl.float32)
    if EXTRA:
        at_extra, for_extra = (
            _extra_places(before, heads, SIZE, EXTRA),
            tl.full([TILE, EXTRA], 0.0, tl.float32),
        )
        extra_q = tl.load(query + at_extra, is_real[:, None], 0.0)
    edge, end = _keys_seen(start, queries, keys, PER_GROUP, TILE, STEP)
    for first in range(0, end, STEP):
        k = load_ragged(key, first_key, keys, [first, group * (SIZE + EXTRA)])
        v = load_ragged(value, first_key, keys, [first, group * SIZE])
        scores = tl.dot(q, tl.trans(k))
        if EXTRA:
            extra_k = load_ragged(extra_key, first_key, keys, [first, group * (SIZE + EXTRA) + SIZE])
            scores = tl.dot(extra_q, tl.trans(extra_k), scores)
        slopes = tl.dot(upstream, tl.trans(v))
        weights = tl.exp2(scores * (SCALE * _LOG2_E) - total[:, None])
        if first >= edge:
            weights = tl.where(tl.arange(0, STEP)[None, :] <= (last_seen - first)[:, None], weights, 0.0)
        for_scores = (weights * (slopes - mean[:, None])).to(k.dtype)
        result = tl.dot(for_scores, k, result)
        if EXTRA:
            for_extra = tl.dot(for_scores, extra_k, for_extra)
    tl.store(grad_query + at, result * SCALE, is_real[:, None])
    if EXTRA:
        tl.store(grad_query + at_extra, for_extra * SCALE, is_real[:, None])


@triton.jit
def _key_gradients(  # type: ignore[no-untyped-def]
    query, key, value, totals, grad, means, grad_key, grad_value, tiles, group_stride, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, EXTRA: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The same, transposed. Rows past the span's end are read as zeros, and so add nothing."""
    group, first_query, first_key, queries, keys, start = _my_tile(tiles, GROUPS)
    column = start + tl.arange(0, TILE)
    before, heads = first_key.to(tl.int64) * GROUPS + group, _heads(column, GROUPS, 1)
    at, at_value = _places(before, heads, SIZE, EXTRA), _places(before, heads, SIZE, 0)
    is_key, first_seeing = column[:, None] < keys, (column - keys + queries) * PER_GROUP
    k, v = tl.load(key + at, is_key, 0.0), tl.load(value + at_value, is_key, 0.0)
    if EXTRA:
        at_extra, for_extra = (
            _extra_places(before, heads, SIZE, EXTRA),
            tl.full([TILE, EXTRA], 0.0, tl.float32),
        )
        extra_k = tl.load(key + at_extra, is_key, 0.0)
    query += (first_query * GROUPS + group) * PER_GROUP * (SIZE + EXTRA)
    grad += (first_query * GROUPS + group) * PER_GROUP * SIZE
    totals += group * group_stride + first_query * PER_GROUP
    means += group * group_stride + first_query * PER_GROUP

    for_key, for_value = tl.full([TILE, SIZE], 0.0, tl.float32), tl.full([TILE, SIZE], 0.0, tl.float32)
    begin, end = tl.maximum(start - keys + queries, 0) * PER_GROUP, queries * PER_GROUP
    # The rows from `edge` on see every key of the tile.
    edge = (start + TILE - 1 - keys + queries) * PER_GROUP
    for first in range(begin, end, STEP):
        row = first + tl.arange(0, STEP)
        query_heads, is_real = _heads(row, GROUPS, PER_GROUP), row < end
        q = tl.load(query + _places(0, query_heads, SIZE, EXTRA), is_real[:, None], 0.0)
        upstream = tl.load(grad + _places(0, query_heads, SIZE, 0), is_real[:, None], 0.0)
        total, mean = tl.load(totals + row, is_real, 0.0), tl.load(means + row, is_real, 0.0)
        scores = tl.dot(k, tl.trans(q))
        if EXTRA:
            extra_q = tl.load(query + _extra_places(0, query_heads, SIZE, EXTRA), is_real[:, None], 0.0)
            scores = tl.dot(extra_k, tl.trans(extra_q), scores)
        slopes = tl.dot(v, tl.trans(upstream))
        weights = tl.exp2(scores * (SCALE * _LOG2_E) - total[None, :])
        if first < edge:
            weights = tl.where(tl.arange(0, STEP)[None, :] >= (first_seeing - first)[:, None], weights, 0.0)
        for_value = tl.dot(weights.to(q.dtype), upstream, for_value)
        for_scores = (weights * (slopes - mean[None, :])).to(q.dtype)
        for_key = tl.dot(for_scores, q, for_key)
        if EXTRA:
            for_extra = tl.dot(for_scores, extra_q, for_extra)
    tl.store(grad_key + at, for_key * SCALE, is_key)
    tl.store(grad_value + at_value, for_value, is_key)
    if EXTRA:
        tl.store(grad_key + at_extra, for_extra * SCALE, is_key)


@lru_cache(maxsize=32)  # Every layer asks for the same.
def _list_tiles(
    spans: tuple[tuple[int, int], ...], left_out: tuple[int, ...], per_group: int | None, tile: int,
    device: torch.device,
) -> Tensor:  # fmt: skip
    """Tiles of rows, or without `per_group` of keys.

    A line holds the span's first query and key, its counts of them, and the tile's start. A span's tiles
    follow one another, as they read the same memory, and its slowest come first.
    """
    counts = np.array(spans)
    sizes, order = (counts[:, 0] * per_group, -1) if per_group else (counts[:, 1], 1)
    starts = [np.arange(0, size, tile)[::order] for size in sizes]
    for number in left_out:
        starts[number] = starts[number][:0]
    lines = np.hstack([counts.cumsum(0) - counts, counts]).repeat(list(map(len, starts)), 0)
    table = np.column_stack([lines, np.concatenate(starts)])
    return send(torch.from_numpy(table.astype(np.int32, order="C")), device)


def _launch(ctx: Any, number: int, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> None:
    kernel, (*_, groups, per_group, size, extra) = (
        (_attend, _query_gradient, _key_gradients)[number],
        ctx.sizes,
    )
    tiles, pair_bytes = TILES[size + extra][number], 2 * (2 * size + extra)
    tiles = fitted(tiles, fixed_bytes=tiles["TILE"] * pair_bytes, bytes_per_step=pair_bytes)
    rows = None if kernel is _key_gradients else per_group
    if len(ctx.long) == len(ctx.lengths):
        return
    table = _list_tiles(
        ctx.lengths, tuple(span.number for span in ctx.long), rows, tiles["TILE"], query.device
    )
    keys: list[Any] = [key, value]
    if kernel is not _key_gradients:
        keys = [
            create_ragged_descriptor(heads.flatten(1), [tiles["STEP"], width]) if width else None
            for heads, width in ((key, size), (key, extra), (value, size))
        ]
    kernel[(len(table) * groups,)](query, *keys, *others, table, *ctx.sizes, **tiles)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans, long: Any, scale: float
    ) -> Tensor:
        (tokens, heads, head_dim), (_, groups, size) = query.shape, value.shape
        per_group, context = heads // groups, torch.empty_like(query[..., :size])
        stride = round_up(tokens * per_group, 16)  # Triton would compile again for any other stride.
        totals = query.new_empty(groups, stride, dtype=torch.float32)  # Each row's log-sum-exp.
        ctx.sizes, ctx.lengths = (
            (stride, scale, groups, per_group, size, head_dim - size),
            tuple(spans.lengths),
        )
        ctx.long, ctx.scale = long, scale
        ctx.long_totals = [long_spans.attend(span, (query, key, value), context, scale) for span in ctx.long]
        _launch(ctx, 0, query, key, value, context, totals)
        ctx.save_for_backward(query, key, value, context, totals)
        return context

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, context, totals = ctx.saved_tensors
        grad_query, grad_key, grad_value, means = map(torch.empty_like, (*inputs, totals))
        by_row = totals, grad.contiguous(), means
        _launch(ctx, 1, *inputs, context, *by_row, grad_query)
        _launch(ctx, 2, *inputs, *by_row, grad_key, grad_value)
        grads = grad_query, grad_key, grad_value
        for span, its_totals in zip(ctx.long, ctx.long_totals, strict=True):
            long_spans.gradients(span, inputs, context, its_totals, by_row[1], ctx.scale, grads)
        return *grads, None, None, None


def attend(query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans, scale: float) -> Tensor:
    inputs = query.contiguous(), key.contiguous(), value.contiguous()
    # cuDNN adds up the queries' gradient in no fixed order.
    has_cudnn = query.shape[2] in _CUDNN_SIZES and not torch.are_deterministic_algorithms_enabled()
    long = list(long_spans.long_spans(spans.lengths)) if has_cudnn else []
    if long and len(spans.lengths) == 1 and long[0].shape == (0, len(query)):
        return long_spans.attend_alone(*inputs, scale).flatten(1)
    return _Attention.apply(*inputs, spans, long, scale).flatten(1)


class TritonAttention(AttentionKernel):
    label, traits = "a Triton kernel", {"scale"}

    def __init__(self, attention: Attention, config: Any, groups: Any) -> None:
        super().__init__(attention, config, groups)
        # The kernels count a span's values in 32 bits.
        self._longest = 2**31 // (attention.heads * attention.head_dim)

    def suits(self, spans: AttentionSpans) -> bool:
        return spans.longest_slot < self._longest

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans) -> Tensor:
        return attend(query, *gather_keys(key, value, spans, self.cp_group), spans, self.scale)


class ShortTritonAttention(TritonAttention):
    label = "a Triton kernel for short sequences"

    def suits(self, spans: AttentionSpans) -> bool:
        return spans.is_short


def own_kernels(layer: Attention, has_cudnn: bool) -> list[type[AttentionKernel]]:
    """Our kernel, where it is the fastest. Before Hopper, torch's FlashAttention-2 already suits the card."""
    is_tuned = layer.head_dim in TILES and layer.value_dim == triton.next_power_of_2(layer.head_dim + 1) // 2
    if not is_tuned or not has_copy_engine():
        return []
    return [ShortTritonAttention if has_cudnn else TritonAttention]
