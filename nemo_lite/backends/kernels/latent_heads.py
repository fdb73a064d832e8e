"""Put latent attention's queries, keys and values together from their parts and turn them, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends.kernels import rope
from nemo_lite.batching.micro_batch import AttentionSpans

_HEADS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _join(  # type: ignore[no-untyped-def]
    projected, expanded, rotary_key, query, key, value, cos, sin, key_places, next_copies,
    projected_stride, rotary_stride, BACKWARD: tl.constexpr, INTERLEAVED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """The forward pass reads the first three tensors and writes the next three. Backward does the reverse."""
    size: tl.constexpr = PLAIN + ROTARY
    token = tl.program_id(0).to(tl.int64)
    place = token if key_places is None else tl.load(key_places + token)
    projected, rotary_key = projected + token * projected_stride, rotary_key + token * rotary_stride
    expanded, query = expanded + token * KEYS * (PLAIN + VALUE), query + token * QUERIES * size
    plain, column = (
        tl.arange(0, rope.power_of_2(PLAIN))[None, :],
        tl.arange(0, rope.power_of_2(ROTARY))[None, :],
    )
    of_value, turns = tl.arange(0, rope.power_of_2(VALUE))[None, :], column < ROTARY

    # A value turns into itself · cos + its partner · sin, where the first of a pair takes the sine negated.
    if INTERLEAVED:
        pair, partner = column // 2, column ^ 1
    else:
        pair, partner = column % (ROTARY // 2), (column + ROTARY // 2) % ROTARY
    c, s = (
        tl.load(cos + token * (ROTARY // 2) + pair, turns),
        tl.load(sin + token * (ROTARY // 2) + pair, turns),
    )
    s = tl.where(column > partner if BACKWARD else column < partner, -s, s)

    source, target = (query, projected) if BACKWARD else (projected, query)
    for first in range(0, QUERIES, _HEADS_AT_ONCE):
        head = first + tl.arange(0, _HEADS_AT_ONCE)[:, None]
        at, inside = head * size + plain, (head < QUERIES) & (plain < PLAIN)
        tl.store(target + at, tl.load(source + at, inside), inside)
        start, turning = head * size + PLAIN, (head < QUERIES) & turns
        own, other = (
            rope.read(source + start + column, turning),
            rope.read(source + start + partner, turning),
        )
        tl.store(target + start + column, own * c + other * s, turning)

    if BACKWARD:  # All heads share the rotary key, so its gradient is the sum of theirs.
        shared = tl.full([_HEADS_AT_ONCE, rope.power_of_2(ROTARY)], 0.0, tl.float32)
    else:
        shared = rope.read(rotary_key + column, turns) * c + rope.read(rotary_key + partner, turns) * s
        shared = tl.broadcast_to(shared, [_HEADS_AT_ONCE, rope.power_of_2(ROTARY)])
    for first in range(0, KEYS, _HEADS_AT_ONCE):
        head = first + tl.arange(0, _HEADS_AT_ONCE)[:, None]
        parts, keys, turning = expanded + head * (PLAIN + VALUE), key + head * size, (head < KEYS) & turns
        is_plain, is_value = (head < KEYS) & (plain < PLAIN), (head < KEYS) & (of_value < VALUE)
        _move(parts + plain, keys + plain, place, next_copies, KEYS * size, is_plain, BACKWARD)
        if VALUE:
            values = value + head * VALUE + of_value
            _move(parts + PLAIN + of_value, values, place, next_copies, KEYS * VALUE, is_value, BACKWARD)
        if BACKWARD:
            shared += rope.sum_copies(keys + PLAIN + column, place, next_copies, KEYS * size, turning) * c
            shared += rope.sum_copies(keys + PLAIN + partner, place, next_copies, KEYS * size, turning) * s
        else:
            rope.write_copies(keys + PLAIN + column, place, next_copies, KEYS * size, turning, shared)
    if BACKWARD:
        tl.store(rotary_key + column, tl.sum(shared, 0)[None, :], turns)


@triton.jit
def _move(  # type: ignore[no-untyped-def]
    part, copies, place, next_copies, WIDTH: tl.constexpr, inside, BACKWARD: tl.constexpr
):
    if BACKWARD:
        tl.store(part, rope.sum_copies(copies, place, next_copies, WIDTH, inside), inside)
    else:
        rope.write_copies(copies, place, next_copies, WIDTH, inside, tl.load(part, inside))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        expanded: Tensor,
        rotary_key: Tensor,
        cos: Tensor,
        sin: Tensor,
        is_interleaved: bool,
        spans: Any,
    ) -> tuple[Tensor, ...]:
        (tokens, queries, size), (_, heads, width), rotary = query.shape, expanded.shape, rotary_key.shape[1]
        key_places, next_copies = (spans.key_places, spans.next_copies) if spans else (None, None)
        keys, value_dim = tokens if next_copies is None else len(next_copies), width - size + rotary
        ctx.shapes = query.shape, expanded.shape, rotary_key.shape
        ctx.turning = cos, sin, key_places, next_copies
        ctx.sizes = is_interleaved, queries, heads, size - rotary, rotary, value_dim
        joined = [
            query.new_empty(shape) for shape in (query.shape, (keys, heads, size), (keys, heads, value_dim))
        ]
        _launch(ctx, [query, expanded, rotary_key], joined, is_backward=False)
        return tuple(joined)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        parts = [grads[0].new_empty(shape) for shape in ctx.shapes]
        _launch(ctx, parts, [grad.contiguous() for grad in grads], is_backward=True)
        return *parts, *[None] * 4


def _launch(ctx: Any, parts: list[Tensor], joined: list[Tensor], is_backward: bool) -> None:
    """The query and the rotary key may be columns of a wider projection."""
    strides = parts[0].stride(0), parts[2].stride(0)
    _join[(len(parts[0]),)](*parts, *joined, *ctx.turning, *strides, is_backward, *ctx.sizes)


def join_latent_heads(
    query: Tensor,
    expanded: Tensor,
    rotary_key: Tensor,
    cos: Tensor,
    sin: Tensor,
    is_interleaved: bool,
    spans: AttentionSpans | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return _Join.apply(query, expanded.contiguous(), rotary_key, cos, sin, is_interleaved, spans)
