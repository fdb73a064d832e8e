"""Triton kernels for the memory-bound steps. No length is compiled in, so a new one costs nothing.

`backends/base.py` gives the shapes, and `torch_layers.py` the same maths in plain torch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    qkv, query, key, value, cos, sin,
    GROUPS: tl.constexpr, PER_GROUP: tl.constexpr, HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    group, slot = head // (PER_GROUP + 2), head % (PER_GROUP + 2)
    inside = (group < GROUPS) & (column < HALF)
    joined = qkv + (token * GROUPS * (PER_GROUP + 2) + head) * 2 * HALF + column
    in_query = query + ((token * GROUPS + group) * PER_GROUP + slot) * 2 * HALF + column
    in_key = key + (token * GROUPS + group) * 2 * HALF + column
    in_value = value + (token * GROUPS + group) * 2 * HALF + column
    is_query, is_key, is_value = slot < PER_GROUP, slot == PER_GROUP, slot > PER_GROUP

    # Values turn by no angle, and the backward pass turns the other way.
    c = tl.where(is_value, 1.0, tl.load(cos + token * HALF + column, column < HALF))
    s = tl.where(is_value, 0.0, tl.load(sin + token * HALF + column, column < HALF))
    if BACKWARD:
        first = tl.load(in_query, inside & is_query, 0.0) + tl.load(in_key, inside & is_key, 0.0)
        first += tl.load(in_value, inside & is_value, 0.0)
        second = tl.load(in_query + HALF, inside & is_query, 0.0) + tl.load(
            in_key + HALF, inside & is_key, 0.0
        )
        second += tl.load(in_value + HALF, inside & is_value, 0.0)
        tl.store(joined, first * c + second * s, inside)
        tl.store(joined + HALF, second * c - first * s, inside)
    else:
        first, second = tl.load(joined, inside), tl.load(joined + HALF, inside)
        low, high = first * c - second * s, second * c + first * s
        tl.store(in_query, low, inside & is_query)
        tl.store(in_query + HALF, high, inside & is_query)
        tl.store(in_key, low, inside & is_key)
        tl.store(in_key + HALF, high, inside & is_key)
        tl.store(in_value, low, inside & is_value)
        tl.store(in_value + HALF, high, inside & is_value)


def _launch_rotate(qkv: Tensor, *others: Tensor, backward: bool) -> None:
    tokens, groups, slots, size = qkv.shape
    blocks = triton.next_power_of_2(groups * slots), triton.next_power_of_2(size // 2)
    _rotate[(tokens,)](qkv, *others, groups, slots - 2, size // 2, *blocks, backward)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        tokens, groups, slots, size = ctx.shape = qkv.shape
        parts = tuple(qkv.new_empty(tokens, heads, size) for heads in (groups * (slots - 2), groups, groups))
        _launch_rotate(qkv.contiguous(), *parts, cos, sin, backward=False)
        ctx.save_for_backward(cos, sin)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad_qkv = grads[0].new_empty(ctx.shape)
        _launch_rotate(grad_qkv, *(grad.contiguous() for grad in grads), *ctx.saved_tensors, backward=True)
        return grad_qkv, None, None


@triton.jit
def _swiglu(  # type: ignore[no-untyped-def]
    both, result, grad_both, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr
):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, at_gate = column < WIDTH, token * 2 * WIDTH + column
    gate = tl.load(both + at_gate, inside).to(tl.float32)
    up = tl.load(both + at_gate + WIDTH, inside).to(tl.float32)
    opening = tl.sigmoid(gate)
    if BACKWARD:  # `result` holds the result's gradient
        grad = tl.load(result + token * WIDTH + column, inside).to(tl.float32)
        tl.store(grad_both + at_gate, grad * up * opening * (1 + gate * (1 - opening)), inside)
        tl.store(grad_both + at_gate + WIDTH, grad * gate * opening, inside)
    else:
        tl.store(result + token * WIDTH + column, gate * opening * up, inside)


def _launch_swiglu(both: Tensor, result: Tensor, grad_both: Tensor | None) -> None:
    width, block = result.shape[-1], 1024
    programs = result.numel() // width * triton.cdiv(width, block)
    _swiglu[(programs,)](both, result, grad_both, width, block, grad_both is not None)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        both = both.contiguous()
        result = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
        _launch_swiglu(both, result, None)
        ctx.save_for_backward(both)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        grad_both = torch.empty_like(both)
        _launch_swiglu(both, grad.contiguous(), grad_both)
        return grad_both


split_and_rotate = _SplitAndRotate.apply
swiglu = _SwiGLU.apply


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
