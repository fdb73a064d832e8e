"""Split the fused projection into queries, keys and values, and rotate them, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize_on_alignment=["second_places"])
def _rotate(  # type: ignore[no-untyped-def]
    qkv, query, key, value, cos, sin, first_places, second_places,
    QUERIES: tl.constexpr, GROUPS: tl.constexpr, HALF: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, QUERY_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, HALF_BLOCK)[None, :]
    c, s = (
        tl.load(cos + token * HALF + column, column < HALF),
        tl.load(sin + token * HALF + column, column < HALF),
    )
    row = qkv + token * (QUERIES + 2 * GROUPS) * 2 * HALF + column

    head = tl.arange(0, QUERY_BLOCK)[:, None]
    joined = row + head * 2 * HALF
    apart = query + (token * QUERIES + head) * 2 * HALF + column
    inside = (head < QUERIES) & (column < HALF)
    _turn(joined, apart, apart, inside, None, c, s, HALF, BACKWARD)

    group = tl.arange(0, GROUP_BLOCK)[:, None]
    joined = row + (QUERIES + group) * 2 * HALF
    inside, within = (group < GROUPS) & (column < HALF), group * 2 * HALF + column
    if first_places is None:
        first = token * GROUPS * 2 * HALF + within
        second, has_copy = first, None
    else:
        first = tl.load(first_places + token) * GROUPS * 2 * HALF + within
        second = tl.load(second_places + token) * GROUPS * 2 * HALF + within
        has_copy = inside & (second >= 0)
    _turn(joined, key + first, key + second, inside, has_copy, c, s, HALF, BACKWARD)
    _turn(
        joined + GROUPS * 2 * HALF, value + first, value + second, inside, has_copy, 1.0, 0.0, HALF, BACKWARD
    )


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    joined, apart, copy, inside, has_copy, c, s, HALF: tl.constexpr, BACKWARD: tl.constexpr
):
    """From `joined` to `apart` and its copy. Backward, their sum turns the other way."""
    if BACKWARD:
        low, high = tl.load(apart, inside).to(tl.float32), tl.load(apart + HALF, inside).to(tl.float32)
        if has_copy is not None:
            low, high = low + tl.load(copy, has_copy, 0.0), high + tl.load(copy + HALF, has_copy, 0.0)
        tl.store(joined, low * c + high * s, inside)
        tl.store(joined + HALF, high * c - low * s, inside)
    else:
        low, high = tl.load(joined, inside).to(tl.float32), tl.load(joined + HALF, inside).to(tl.float32)
        low, high = low * c - high * s, high * c + low * s
        tl.store(apart, low, inside)
        tl.store(apart + HALF, high, inside)
        if has_copy is not None:
            tl.store(copy, low, has_copy)
            tl.store(copy + HALF, high, has_copy)


def _launch_rotate(qkv: Tensor, parts: list[Tensor], turning: tuple[Any, ...], backward: bool) -> None:
    (tokens, queries, size), groups = parts[0].shape, parts[1].shape[1]
    blocks = map(triton.next_power_of_2, (groups, queries, size // 2))
    _rotate[(tokens,)](qkv, *parts, *turning, queries, groups, size // 2, *blocks, backward)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, groups: int, cos: Tensor, sin: Tensor, spans: Any
    ) -> tuple[Tensor, ...]:
        tokens, heads, size = ctx.shape = qkv.shape
        shared = spans.key_places is not None
        keys = len(spans.key_index) if shared else tokens
        ctx.turning = (cos, sin, *(spans.key_places if shared else (None, None)))
        shapes = (tokens, heads - 2 * groups), (keys, groups), (keys, groups)
        parts = [qkv.new_empty(*shape, size) for shape in shapes]
        _launch_rotate(qkv.contiguous(), parts, ctx.turning, backward=False)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_qkv = grads[0].new_empty(ctx.shape)
        _launch_rotate(grad_qkv, [grad.contiguous() for grad in grads], ctx.turning, backward=True)
        return grad_qkv, None, None, None, None


split_and_rotate = _SplitAndRotate.apply
