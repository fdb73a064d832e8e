"""RMSNorm at the start of a residual branch. Its backward pass adds the residual's gradient on the way.

That takes four passes over the hidden states, where a norm and then an addition take six.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends.torch_layers import RMSNorm

# Each sums the weight's gradient over its own tokens, so the order of additions is the same on any GPU.
_BACKWARD_PROGRAMS = 512


@triton.jit
def _normalize(  # type: ignore[no-untyped-def]
    hidden, weight, normed, scales, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = token * WIDTH + column, column < WIDTH
    values = tl.load(hidden + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(normed + at, values * scale * tl.load(weight + column, inside, 0.0).to(tl.float32), inside)
    tl.store(scales + token, scale)


@triton.jit(do_not_specialize=["tokens"])
def _gradients(  # type: ignore[no-untyped-def]
    hidden, weight, scales, grad_normed, grad_residual, grad_hidden, weight_grad_parts, tokens,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    weight_grad = tl.full([BLOCK], 0.0, tl.float32)
    token = program
    while token < tokens:
        at, scale = token.to(tl.int64) * WIDTH + column, tl.load(scales + token)
        unit = tl.load(hidden + at, inside, 0.0).to(tl.float32) * scale
        upstream = tl.load(grad_normed + at, inside, 0.0).to(tl.float32)
        residual = tl.load(grad_residual + at, inside, 0.0)
        weight_grad += upstream * unit
        grad_unit = upstream * gain
        along = tl.sum(grad_unit * unit) / WIDTH  # the part that only changes the length, which is undone
        tl.store(grad_hidden + at, (grad_unit - along * unit) * scale + residual.to(tl.float32), inside)
        token += tl.num_programs(0)
    if weight_grad_parts is not None:
        tl.store(weight_grad_parts + program * WIDTH + column, weight_grad, inside)


def _sizes(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 32)}


class _NormAndResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed = torch.empty_like(hidden)
        scales = hidden.new_empty(hidden.numel() // len(weight), dtype=torch.float32)
        _normalize[(len(scales),)](hidden, weight, normed, scales, eps, **_sizes(len(weight)))
        ctx.save_for_backward(hidden, weight, scales)
        return normed, hidden

    @staticmethod
    def backward(ctx: Any, grad_normed: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scales = ctx.saved_tensors
        tokens, width = len(scales), len(weight)
        programs, grad_hidden = min(tokens, _BACKWARD_PROGRAMS), torch.empty_like(hidden)
        parts = scales.new_empty(programs, width) if ctx.needs_input_grad[1] else None
        upstream = grad_normed.contiguous(), grad_residual.contiguous()
        _gradients[(programs,)](
            hidden, weight, scales, *upstream, grad_hidden, parts, tokens, **_sizes(width)
        )
        return grad_hidden, None if parts is None else parts.sum(0).to(weight.dtype), None


class ResidualNorm(RMSNorm):
    def forward(self, hidden: Tensor) -> Any:
        return _NormAndResidual.apply(hidden.contiguous(), self.weight, self.eps)
