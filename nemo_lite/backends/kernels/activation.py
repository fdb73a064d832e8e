"""SwiGLU, which under FP8 also finds the largest magnitude of what it writes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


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


def swiglu(both: Tensor, quantize: Any = None, quantize_grad: Any = None) -> Tensor:
    """`quantize(values, largest magnitude)` makes the FP8 tensor that the next linear layer takes."""
    return _SwiGLU.apply(both, quantize, quantize_grad)
