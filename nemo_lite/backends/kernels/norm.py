"""RMSNorm at either end of a residual branch, with the residual's addition done on the way.

That takes four passes over the hidden states, where a norm and then an addition take six. At the start of a
branch the addition is in the backward pass, and at its end in the forward pass.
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
    hidden, weight, residual, normed, scales, branch, summed, eps,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = token * WIDTH + column, column < WIDTH
    values = tl.load(hidden + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32) + CENTRED
    if branch is not None:  # The sum is rounded, as it would be by a kernel of its own.
        values = (values + tl.load(branch + at, inside, 0.0).to(tl.float32)).to(summed.dtype.element_ty)
        tl.store(summed + at, values, inside)
        values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values = values * scale * gain
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(normed + at, values, inside)
    if scales is not None:
        tl.store(scales + token, scale)


@triton.jit(do_not_specialize=["tokens"])
def _gradients(  # type: ignore[no-untyped-def]
    hidden, weight, scales, grad_normed, grad_residual, grad_hidden, weight_grad_parts, tokens,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32) + CENTRED
    weight_grad = tl.full([BLOCK], 0.0, tl.float32)
    token = program
    while token < tokens:
        at, scale = token.to(tl.int64) * WIDTH + column, tl.load(scales + token)
        unit = tl.load(hidden + at, inside, 0.0).to(tl.float32) * scale
        upstream = tl.load(grad_normed + at, inside, 0.0).to(tl.float32)
        residual = 0.0
        if grad_residual is not None:
            residual = tl.load(grad_residual + at, inside, 0.0).to(tl.float32)
        weight_grad += upstream * unit
        grad_unit = upstream * gain
        # This part of the gradient would only change the length, which the norm undoes.
        along = tl.sum(grad_unit * unit) / WIDTH
        tl.store(grad_hidden + at, (grad_unit - along * unit) * scale + residual, inside)
        token += tl.num_programs(0)
    if weight_grad_parts is not None:
        tl.store(weight_grad_parts + program * WIDTH + column, weight_grad, inside)


def _constants(norm: RMSNorm) -> dict[str, int]:
    width = len(norm.weight)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 32)
    return {"CENTRED": int(norm.is_centred), "WIDTH": width, "BLOCK": block, "num_warps": warps}


class _Norm(torch.autograd.Function):
    """Given a residual, it returns that plus the normed input. Otherwise it returns the input as well."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, residual: Tensor | None, norm: RMSNorm) -> Any:
        normed, ctx.constants = torch.empty_like(hidden), _constants(norm)
        scales = hidden.new_empty(hidden.numel() // len(weight), dtype=torch.float32)
        _normalize[(len(scales),)](
            hidden, weight, residual, normed, scales, None, None, norm.eps, **ctx.constants
        )
        ctx.save_for_backward(hidden, weight, scales)
        return (normed, hidden) if residual is None else normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor, passed_on: Tensor | None = None) -> tuple[Tensor | None, ...]:
        hidden, weight, scales = ctx.saved_tensors
        tokens, width = len(scales), len(weight)
        programs, grad_hidden = min(tokens, _BACKWARD_PROGRAMS), torch.empty_like(hidden)
        parts = scales.new_empty(programs, width) if ctx.needs_input_grad[1] else None
        upstream = grad.contiguous(), None if passed_on is None else passed_on.contiguous()
        _gradients[(programs,)](
            hidden, weight, scales, *upstream, grad_hidden, parts, tokens, **ctx.constants
        )
        for_weight = None if parts is None else parts.sum(0).to(weight.dtype)
        return grad_hidden, for_weight, grad if passed_on is None else None, None


class ResidualNorm(RMSNorm):
    def forward(self, hidden: Tensor) -> Any:
        return _Norm.apply(hidden.contiguous(), self.weight, None, self)

    def after_sum(self, residual: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward(residual + branch)`, in one kernel. It has no backward pass."""
        residual, branch = residual.contiguous(), branch.contiguous()
        normed, summed = torch.empty_like(residual), torch.empty_like(residual)
        _normalize[(residual.numel() // len(self.weight),)](
            residual, self.weight, None, normed, None, branch, summed, self.eps, **_constants(self)
        )
        return normed, summed


class ClosingNorm(RMSNorm):
    def forward(self, branch: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        return _Norm.apply(branch.contiguous(), self.weight, residual.contiguous(), self)
