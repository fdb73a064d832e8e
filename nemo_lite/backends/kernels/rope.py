"""Split the fused projection into queries, keys and values, normalize their heads and turn them, in one pass.

A head is read in three parts: the two halves of the values that turn, and the rest.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends.base import HeadNorms
from nemo_lite.batching.micro_batch import AttentionSpans

_VALUES_PER_WARP = 2048


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    qkv, grad_qkv, query, key, value, cos, sin, key_places, next_copies,
    query_gain, key_gain, gain_grads, eps, CENTRED: tl.constexpr,
    QUERIES: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, APART: tl.constexpr,
):  # fmt: skip
    """In the backward pass `grad_qkv` is set, and `query`, `key` and `value` hold gradients.

    Generation has too few tokens to fill a GPU. With APART, three programs share a token's work.
    """
    token = tl.program_id(0).to(tl.int64)
    row = token * (QUERIES + 2 * GROUPS) * SIZE
    cos += token * HALF
    sin += token * HALF
    among_keys = token if key_places is None else tl.load(key_places + token)
    if not APART or tl.program_id(1) == 0:
        _turn(
            qkv, grad_qkv, row, query, token, None, cos, sin,
            query_gain, gain_grads, 0, eps, CENTRED, QUERIES, SIZE, HALF,
        )  # fmt: skip
    row += QUERIES * SIZE
    if not APART or tl.program_id(1) == 1:
        _turn(
            qkv, grad_qkv, row, key, among_keys, next_copies, cos, sin,
            key_gain, gain_grads, 1, eps, CENTRED, GROUPS, SIZE, HALF,
        )  # fmt: skip

    column = tl.arange(0, power_of_2(GROUPS * SIZE))
    row, inside = row + GROUPS * SIZE, column < GROUPS * SIZE
    if grad_qkv is not None:
        grads = sum_copies(value + column, among_keys, next_copies, GROUPS * SIZE, inside)
        tl.store(grad_qkv + row + column, grads, inside)
    elif not APART or tl.program_id(1) == 2:
        values = tl.load(qkv + row + column, inside)
        write_copies(value + column, among_keys, next_copies, GROUPS * SIZE, inside, values)


@triton.constexpr_function
def power_of_2(size):  # type: ignore[no-untyped-def]
    return 1 << (max(int(getattr(size, "value", size)), 1) - 1).bit_length()


@triton.jit
def read(pointers, inside):  # type: ignore[no-untyped-def]
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def write_copies(target, place, next_copies, WIDTH: tl.constexpr, inside, values):  # type: ignore[no-untyped-def]
    """A shared prompt's keys and values are written once for each answer."""
    tl.store(target + place * WIDTH, values, inside)
    if next_copies is not None:
        copy = tl.load(next_copies + place)
        while copy >= 0:
            tl.store(target + copy * WIDTH, values, inside)
            copy = tl.load(next_copies + copy)


@triton.jit
def sum_copies(source, place, next_copies, WIDTH: tl.constexpr, inside):  # type: ignore[no-untyped-def]
    """The backward pass of `write_copies`."""
    total = read(source + place * WIDTH, inside)
    if next_copies is not None:
        copy = tl.load(next_copies + place)
        while copy >= 0:
            total += read(source + copy * WIDTH, inside)
            copy = tl.load(next_copies + copy)
    return total


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    qkv, grad_qkv, row, apart, place, next_copies, cos, sin, gain, gain_grads, WHICH: tl.constexpr, eps,
    CENTRED: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    head = tl.arange(0, power_of_2(HEADS))[:, None]
    column = tl.arange(0, power_of_2(HALF))[None, :]
    beyond = tl.arange(0, power_of_2(SIZE - 2 * HALF))[None, :]
    turns, stays = column < HALF, beyond < SIZE - 2 * HALF
    at_low, at_rest = head * SIZE + column, head * SIZE + 2 * HALF + beyond
    inside, inside_rest = (head < HEADS) & turns, (head < HEADS) & stays
    c, s = tl.load(cos + column, turns, 0.0), tl.load(sin + column, turns, 0.0)
    if grad_qkv is None or gain is not None:
        low, high = read(qkv + row + at_low, inside), read(qkv + row + at_low + HALF, inside)
        rest = read(qkv + row + at_rest, inside_rest)
    if gain is not None:
        squares = tl.sum(low * low + high * high, 1)
        if SIZE > 2 * HALF:
            squares += tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / SIZE + eps)[:, None]
        low, high, rest = low * scale, high * scale, rest * scale
        gain_low = read(gain + column, turns) + CENTRED
        gain_high = read(gain + HALF + column, turns) + CENTRED
        gain_rest = read(gain + 2 * HALF + beyond, stays) + CENTRED

    if grad_qkv is None:
        if gain is not None:
            low, high, rest = low * gain_low, high * gain_high, rest * gain_rest
        write_copies(apart + at_low, place, next_copies, HEADS * SIZE, inside, low * c - high * s)
        write_copies(apart + at_low + HALF, place, next_copies, HEADS * SIZE, inside, high * c + low * s)
        if SIZE > 2 * HALF:
            write_copies(apart + at_rest, place, next_copies, HEADS * SIZE, inside_rest, rest)
    else:
        first = sum_copies(apart + at_low, place, next_copies, HEADS * SIZE, inside)
        second = sum_copies(apart + at_low + HALF, place, next_copies, HEADS * SIZE, inside)
        for_low, for_high = first * c + second * s, second * c - first * s
        for_rest = sum_copies(apart + at_rest, place, next_copies, HEADS * SIZE, inside_rest)
        if gain is not None:
            mine = gain_grads + (tl.program_id(0).to(tl.int64) * 2 + WHICH) * SIZE
            tl.store(mine + column, tl.sum(for_low * low, 0)[None, :], turns)
            tl.store(mine + HALF + column, tl.sum(for_high * high, 0)[None, :], turns)
            for_low, for_high = for_low * gain_low, for_high * gain_high
            # This part of the gradient would only change the head's length, which the norm undoes.
            along = tl.sum(for_low * low + for_high * high, 1)
            if SIZE > 2 * HALF:
                tl.store(mine + 2 * HALF + beyond, tl.sum(for_rest * rest, 0)[None, :], stays)
                for_rest *= gain_rest
                along += tl.sum(for_rest * rest, 1)
            along = along[:, None] / SIZE
            for_low, for_high = (for_low - along * low) * scale, (for_high - along * high) * scale
            for_rest = (for_rest - along * rest) * scale
        tl.store(grad_qkv + row + at_low, for_low, inside)
        tl.store(grad_qkv + row + at_low + HALF, for_high, inside)
        if SIZE > 2 * HALF:
            tl.store(grad_qkv + row + at_rest, for_rest, inside_rest)


def _warps(queries: int, size: int, pairs: int) -> int:
    """As few as have the registers for a token's queries, since sums across warps are slow."""
    padded = size if size == 2 * pairs else 2 * size  # Each of a head's parts is padded to a power of two.
    return min(triton.next_power_of_2(triton.cdiv(queries * padded, _VALUES_PER_WARP)), 8)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        query_gain: Any,
        key_gain: Any,
        eps: float,
        is_centred: bool,
        groups: int,
        cos: Tensor,
        sin: Tensor,
        spans: Any,
    ) -> tuple[Tensor, ...]:
        tokens, heads, size = ctx.shape = qkv.shape
        key_places, next_copies = (spans.key_places, spans.next_copies) if spans else (None, None)
        keys = tokens if next_copies is None else len(next_copies)
        ctx.turning = cos, sin, key_places, next_copies, query_gain, key_gain
        ctx.sizes = eps, int(is_centred), heads - 2 * groups, groups, size, cos.shape[1]
        ctx.warps = _warps(heads - 2 * groups, size, cos.shape[1])
        parts = [
            qkv.new_empty(*shape, size)
            for shape in ((tokens, heads - 2 * groups), (keys, groups), (keys, groups))
        ]
        programs, warps = (3, 4) if (is_apart := spans is None) else (1, ctx.warps)
        _rotate[tokens, programs](
            qkv, None, *parts, *ctx.turning, None, *ctx.sizes, is_apart, num_warps=max(warps, ctx.warps)
        )
        ctx.save_for_backward(None if query_gain is None else qkv)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (qkv,), (tokens, _, size) = ctx.saved_tensors, ctx.shape
        grad_qkv = grads[0].new_empty(ctx.shape)
        # Each token's share of the two gains' gradients. Summing them afterwards keeps the order fixed.
        shares = None if qkv is None else qkv.new_empty(tokens, 2, size, dtype=torch.float32)
        apart = (grad.contiguous() for grad in grads)
        _rotate[(tokens,)](
            qkv, grad_qkv, *apart, *ctx.turning, shares, *ctx.sizes, False, num_warps=ctx.warps
        )
        gain_grads = (None, None) if shares is None else shares.sum(0).to(ctx.turning[-1].dtype)
        return grad_qkv, *gain_grads, *[None] * 6


def split_and_rotate(
    qkv: Tensor,
    kv_heads: int,
    cos: Tensor,
    sin: Tensor,
    spans: AttentionSpans | None,
    norms: HeadNorms | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return _SplitAndRotate.apply(
        qkv.contiguous(), *(norms or (None, None, 0.0, False)), kv_heads, cos, sin, spans
    )


@triton.jit
def _rotate_alone(  # type: ignore[no-untyped-def]
    heads, turned, cos, sin, STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    _turn(
        heads, None, token * STRIDE, turned, token, None, cos + token * HALF, sin + token * HALF,
        None, None, 0, 0.0, 0, HEADS, SIZE, HALF,
    )  # fmt: skip


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (tokens, count, size), ctx.angles = heads.shape, (cos, sin)
        heads, turned = (
            heads if heads.stride()[1:] == (size, 1) else heads.contiguous(),
            heads.new_empty(heads.shape),
        )
        sizes = count, size, cos.shape[1]
        _rotate_alone[(tokens,)](heads, turned, cos, sin, heads.stride(0), *sizes, num_warps=_warps(*sizes))
        return turned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return rotate(grad, ctx.angles[0], -ctx.angles[1]), None, None


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotate.apply(heads, cos, sin)
