"""SwiGLU, which under FP8 also finds the largest magnitude of what it writes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _swiglu(  # type: ignore[no-untyped-def]
    both, result, grad_both, maxima, weights, weight_grads, WIDTH: tl.constexpr, BLOCK: tl.constexpr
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
        if weights is not None:
            written *= tl.load(weights + token)
        tl.store(result + token * WIDTH + column, written, inside)
    else:  # In the backward pass, `result` holds the result's gradient.
        grad = tl.load(result + token * WIDTH + column, inside, 0.0).to(tl.float32)
        if weights is not None:
            tl.store(weight_grads + tl.program_id(0), tl.sum(grad * gate * opening * up))
            grad *= tl.load(weights + token)
        grad_gate, grad_up = grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening
        tl.store(grad_both + at_gate, grad_gate, inside)
        tl.store(grad_both + at_gate + WIDTH, grad_up, inside)
        written = tl.maximum(tl.abs(grad_gate), tl.abs(grad_up))
    if maxima is not None:
        tl.store(maxima + tl.program_id(0), tl.max(tl.abs(written)))


def _launch_swiglu(
    both: Tensor, result: Tensor, grad_both: Tensor | None, weights: Tensor | None, quantize: Any
) -> tuple[Tensor, Tensor | None]:
    width, block = result.shape[-1], 1024
    shape = (
        result.numel() // width,
        triton.cdiv(width, block),
    )  # There is a program for each block of each row.
    maxima = both.new_empty(shape, dtype=torch.float32) if quantize else None
    weight_grads = None if weights is None or grad_both is None else weights.new_empty(shape)
    if len(result):
        _swiglu[(shape[0] * shape[1],)](both, result, grad_both, maxima, weights, weight_grads, width, block)
    written = result if grad_both is None else grad_both
    return written if maxima is None else quantize(written, maxima.max()), weight_grads


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor | None, quantize: Any, quantize_grad: Any) -> Tensor:
        both, ctx.quantize = both.contiguous(), quantize_grad
        ctx.save_for_backward(both, weights)
        result = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
        return _launch_swiglu(both, result, None, weights, quantize)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        both, weights = ctx.saved_tensors
        grad_both, parts = _launch_swiglu(
            both, grad.contiguous(), torch.empty_like(both), weights, ctx.quantize
        )
        return grad_both, None if parts is None else parts.sum(1), None, None


def swiglu(both: Tensor, quantize: Any = None, quantize_grad: Any = None) -> Tensor:
    """`quantize(values, largest magnitude)` makes the FP8 tensor that the next linear layer takes."""
    return _SwiGLU.apply(both, None, quantize, quantize_grad)


def weighted_swiglu(both: Tensor, weights: Tensor) -> Tensor:
    return _SwiGLU.apply(both, weights.contiguous(), None, None)
