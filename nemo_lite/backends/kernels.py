"""Triton kernels for the memory-bound steps. No length is compiled in, so a new one costs nothing.

`backends/base.py` gives the shapes, and `torch_layers.py` the same maths in plain torch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize_on_alignment=["second_places"])
def _rotate(  # type: ignore[no-untyped-def]
    qkv, query, key, value, cos, sin, first_places, second_places,
    GROUPS: tl.constexpr, PER_GROUP: tl.constexpr, HALF: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, QUERY_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, HALF_BLOCK)[None, :]
    c, s = (
        tl.load(cos + token * HALF + column, column < HALF),
        tl.load(sin + token * HALF + column, column < HALF),
    )
    row = qkv + token * GROUPS * (PER_GROUP + 2) * 2 * HALF + column

    head = tl.arange(0, QUERY_BLOCK)[:, None]
    joined = row + (head + head // PER_GROUP * 2) * 2 * HALF
    apart = query + (token * GROUPS * PER_GROUP + head) * 2 * HALF + column
    inside = (head < GROUPS * PER_GROUP) & (column < HALF)
    _turn(joined, apart, apart, inside, None, c, s, HALF, BACKWARD)

    group = tl.arange(0, GROUP_BLOCK)[:, None]
    joined = row + (group * (PER_GROUP + 2) + PER_GROUP) * 2 * HALF
    inside, within = (group < GROUPS) & (column < HALF), group * 2 * HALF + column
    if first_places is None:
        first = token * GROUPS * 2 * HALF + within
        second, has_copy = first, None
    else:
        first = tl.load(first_places + token) * GROUPS * 2 * HALF + within
        second = tl.load(second_places + token) * GROUPS * 2 * HALF + within
        has_copy = inside & (second >= 0)
    _turn(joined, key + first, key + second, inside, has_copy, c, s, HALF, BACKWARD)
    _turn(joined + 2 * HALF, value + first, value + second, inside, has_copy, 1.0, 0.0, HALF, BACKWARD)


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
    tokens, groups, slots, size = qkv.shape
    blocks = map(triton.next_power_of_2, (groups, groups * (slots - 2), size // 2))
    _rotate[(tokens,)](qkv, *parts, *turning, groups, slots - 2, size // 2, *blocks, backward)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, attending: Any) -> tuple[Tensor, ...]:
        tokens, groups, slots, size = ctx.shape = qkv.shape
        shared = attending.key_places is not None
        keys = len(attending.key_index) if shared else tokens
        ctx.turning = (cos, sin, *(attending.key_places if shared else (None, None)))
        shapes = (tokens, groups * (slots - 2)), (keys, groups), (keys, groups)
        parts = [qkv.new_empty(*shape, size) for shape in shapes]
        _launch_rotate(qkv.contiguous(), parts, ctx.turning, backward=False)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_qkv = grads[0].new_empty(ctx.shape)
        _launch_rotate(grad_qkv, [grad.contiguous() for grad in grads], ctx.turning, backward=True)
        return grad_qkv, None, None, None


@triton.jit
def _swiglu(  # type: ignore[no-untyped-def]
    both, result, grad_both, maxima, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, at_gate = column < WIDTH, token * 2 * WIDTH + column
    gate = tl.load(both + at_gate, inside, 0.0).to(tl.float32)
    up = tl.load(both + at_gate + WIDTH, inside, 0.0).to(tl.float32)
    opening = tl.sigmoid(gate)
    if grad_both is None:
        written = gate * opening * up
        tl.store(result + token * WIDTH + column, written, inside)
    else:  # `result` holds the result's gradient
        grad = tl.load(result + token * WIDTH + column, inside, 0.0).to(tl.float32)
        grad_gate, grad_up = grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening
        tl.store(grad_both + at_gate, grad_gate, inside)
        tl.store(grad_both + at_gate + WIDTH, grad_up, inside)
        written = tl.maximum(tl.abs(grad_gate), tl.abs(grad_up))
    if maxima is not None:
        tl.store(maxima + tl.program_id(0), tl.max(tl.abs(written)))


def _launch_swiglu(both: Tensor, result: Tensor, grad_both: Tensor | None, quantize: Any) -> Tensor:
    width, block = result.shape[-1], 1024
    programs = result.numel() // width * triton.cdiv(width, block)
    maxima = both.new_empty(programs, dtype=torch.float32) if quantize else None
    _swiglu[(programs,)](both, result, grad_both, maxima, width, block)
    written = result if grad_both is None else grad_both
    return written if maxima is None else quantize(written, maxima.max())


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, quantize: Any, quantize_grad: Any) -> Tensor:
        both, ctx.quantize = both.contiguous(), quantize_grad
        ctx.save_for_backward(both)
        return _launch_swiglu(both, both.new_empty(*both.shape[:-1], both.shape[-1] // 2), None, quantize)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (both,) = ctx.saved_tensors
        return _launch_swiglu(both, grad.contiguous(), torch.empty_like(both), ctx.quantize), None, None


split_and_rotate = _SplitAndRotate.apply


def swiglu(both: Tensor, quantize: Any = None, quantize_grad: Any = None) -> Tensor:
    """`quantize(values, largest magnitude)` makes the FP8 tensor that the next linear layer takes."""
    return _SwiGLU.apply(both, quantize, quantize_grad)


@triton.jit
def _log_sum_exp(  # type: ignore[no-untyped-def]
    logits, result, WIDTH: tl.constexpr, REAL: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    largest, total = -float("inf"), 0.0
    for start in range(0, REAL, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH).to(tl.float32)
        values = tl.where(column < REAL, values, -float("inf"))
        larger = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger))
        largest = larger
    tl.store(result + row, largest + tl.log(total))


def log_sum_exp(logits: Tensor, real: int) -> Tensor:
    result = logits.new_empty(len(logits), dtype=torch.float32)
    _log_sum_exp[(len(logits),)](logits, result, logits.shape[1], real, 8192, num_warps=8)
    return result


@triton.jit(do_not_specialize_on_alignment=["totals", "columns", "gradients"])
def _logit_gradients(  # type: ignore[no-untyped-def]
    logits, totals, columns, gradients, WIDTH: tl.constexpr, REAL: tl.constexpr, BLOCK: tl.constexpr
):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    place = logits + row * WIDTH + column
    softmax = tl.exp(tl.load(place, column < WIDTH).to(tl.float32) - tl.load(totals + row))
    slope = tl.where(column == tl.load(columns + row), 1.0, 0.0) - softmax
    tl.store(place, tl.where(column < REAL, slope * tl.load(gradients + row), 0.0), column < WIDTH)


def logit_gradients(logits: Tensor, real: int, total: Tensor, columns: Tensor, gradients: Tensor) -> Tensor:
    (rows, width), block = logits.shape, 2048
    _logit_gradients[(rows * triton.cdiv(width, block),)](
        logits, total, columns, gradients, width, real, block
    )
    return logits
