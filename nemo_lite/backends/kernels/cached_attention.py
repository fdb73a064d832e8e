"""Attention over the paged cache: write the new keys, attend tile by tile, and merge each query's parts."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends.base import TILE_FIELDS, PagedKeys
from nemo_lite.families.layers import Attention

_LOG2_E = tl.constexpr(math.log2(math.e))
_FIELDS = tl.constexpr(TILE_FIELDS)


@triton.constexpr_function
def _block(size):  # type: ignore[no-untyped-def]
    """A side of a product is a power of two, and at least 16."""
    return max(1 << (int(getattr(size, "value", size)) - 1).bit_length(), 16)


@triton.jit(do_not_specialize=["capacity"])
def _write(  # type: ignore[no-untyped-def]
    key, value, cache, slots, capacity, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    head, inside = (column // SIZE).to(tl.int64), column < HEADS * SIZE
    source, slot = token * HEADS * SIZE + column, tl.load(slots + token)
    target = cache + (head * capacity + slot) * SIZE + column % SIZE
    tl.store(target, tl.load(key + source, inside), inside)
    if value is not None:
        tl.store(target + capacity.to(tl.int64) * HEADS * SIZE, tl.load(value + source, inside), inside)


@triton.jit(
    do_not_specialize=["capacity", "table_width"], do_not_specialize_on_alignment=["tiles", "positions"]
)
def _attend(  # type: ignore[no-untyped-def]
    query, cache, table, tiles, positions, mixed, totals, capacity, table_width, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, EXTRA: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row is one head of one query. The heads that share a key-value head read it together.

    A latent's key has EXTRA columns, and the SIZE before them are also its value.
    """
    width: tl.constexpr = SIZE + EXTRA
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * _FIELDS, tl.program_id(0) % KV_HEADS
    count = tl.load(tile + 1)
    if count * GROUP > tl.program_id(1) * ROWS:
        row, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
        token, head = tl.load(tile) + row // GROUP, kv_head * GROUP + row % GROUP
        is_real, inside = row < count * GROUP, (column < SIZE)[None, :]
        queries = query + (token.to(tl.int64) * KV_HEADS * GROUP + head)[:, None] * width
        q = tl.load(queries + column[None, :], is_real[:, None] & inside, 0.0)
        if EXTRA:
            extra = SIZE + tl.arange(0, _block(EXTRA))[None, :]
            extra_q = tl.load(queries + extra, is_real[:, None] & (extra < width), 0.0)
        # These count from the segment's first token, as the keys do.
        own = tl.load(positions + token, is_real, -1).to(tl.int32) - tl.load(tile + 3)
        low, high = tl.load(tile + 4), tl.minimum(tl.load(tile + 5), tl.max(own) + 1)
        pages = table + tl.load(tile + 2) * table_width
        keys = cache + kv_head.to(tl.int64) * capacity * width
        values = keys + capacity.to(tl.int64) * KV_HEADS * SIZE
        top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        result = tl.zeros([ROWS, BLOCK], tl.float32)
        within = tl.arange(0, STEP)[:, None] * width
        for first in range(low, high, STEP):
            index = first + tl.arange(0, STEP)
            slot = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + first % PAGE
            is_written = (index < high)[:, None]  # The other slots may hold a NaN.
            k = tl.load(keys + slot * width + (within + column[None, :]), is_written & inside, 0.0)
            scores = tl.dot(q, tl.trans(k))
            if EXTRA:
                extra_k = tl.load(keys + slot * width + (within + extra), is_written & (extra < width), 0.0)
                scores, v = tl.dot(extra_q, tl.trans(extra_k), scores), k
            else:
                v = tl.load(values + slot * width + (within + column[None, :]), is_written & inside, 0.0)
            distance = own[:, None] - index[None, :]
            is_seen = (distance >= 0) & (index < high)[None, :]
            if WINDOW:
                is_seen &= distance < WINDOW
            scores = tl.where(is_seen, scores * (scale * _LOG2_E), -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            total, top = total * shrink + tl.sum(weights, 1), new_top
            result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None])
        total = tl.where(total == 0, 1.0, total)
        place = (token.to(tl.int64) * KV_HEADS * GROUP + head) * PARTS + tl.load(tile + 6)
        target = mixed + place[:, None] * SIZE + column[None, :]
        tl.store(target, result / total[:, None], is_real[:, None] & inside)
        tl.store(totals + place, top + tl.log2(total), is_real)


@triton.jit(do_not_specialize_on_alignment=["part_counts"])
def _merge(  # type: ignore[no-untyped-def]
    mixed, totals, part_counts, sinks, merged,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    count, inside = tl.load(part_counts + row // HEADS).to(tl.int32), column < SIZE
    top, total, result = -1e30, 0.0, tl.zeros([BLOCK], tl.float32)
    # With few queries, waiting for memory is all that this kernel does. So it asks for many parts at once.
    at_once: tl.constexpr = min(PARTS, max(2048 // BLOCK, 4))
    for first in range(0, count, at_once):
        part = first + tl.arange(0, at_once)
        logs = tl.load(totals + row * PARTS + part, part < count, -float("inf"))
        at = (row * PARTS + part)[:, None] * SIZE + column[None, :]
        parts = tl.load(mixed + at, (part < count)[:, None] & inside[None, :], 0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, shrink = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        total, top = total * shrink + tl.sum(weights), new_top
        result = result * shrink + tl.sum(parts * weights[:, None], 0)
    total += count == 0  # Padding has no part.
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + row % HEADS).to(tl.float32) * _LOG2_E - top)
    tl.store(merged + row * SIZE + column, result / total, inside)


def attend_cached(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cache: Tensor,
    paged: PagedKeys,
    attention: Attention,
    sinks: Tensor | None,
) -> Tensor:
    (tokens, heads, width), kv_heads, capacity = query.shape, key.shape[1], cache.shape[2]
    _write[(tokens,)](
        key, value, cache, paged.slots, capacity, kv_heads, width, triton.next_power_of_2(kv_heads * width)
    )
    size, group = attention.cached_value_dim, heads // kv_heads
    mixed = query.new_empty(tokens, heads, paged.parts, size, dtype=torch.float32)
    totals, merged = mixed.new_empty(mixed.shape[:3]), query.new_empty(tokens, heads, size)
    block = _block(size)
    # All of a latent's heads read one key. Their sums outgrow a program's registers, so several take a tile.
    rows, step = _block(min(paged.queries * group, 16_384 // block)), min(8192 // block, paged.page)
    if len(paged.tiles):
        _attend[len(paged.tiles) * kv_heads, triton.cdiv(paged.queries * group, rows)](
            query, cache, paged.table, paged.tiles, paged.positions, mixed, totals,
            capacity, paged.table.shape[1], attention.scale,
            kv_heads, group, size, width - size, attention.scores.window or 0,
            paged.page, paged.parts, rows, step, block,
            num_warps=8 if rows * block >= 16_384 else 2 if rows * block <= 2048 else 4,
            num_stages=3 if 16 < rows <= 64 else 2,
        )  # fmt: skip
    _merge[(tokens * heads,)](
        mixed, totals, paged.part_counts, sinks, merged, heads, size, paged.parts, block, num_warps=1
    )
    return merged.flatten(1)
