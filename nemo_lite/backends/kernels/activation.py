"""The gated activation of an MLP, which under FP8 also finds the largest magnitude of what it writes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.families.layers import Activation

_BLOCK = 1024


@triton.jit
def _glu(  # type: ignore[no-untyped-def]
    both, result, grad_both, maxima, weights, weight_grads, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, UP_OFFSET: tl.constexpr, LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK
    column, row = first + tl.arange(0, BLOCK), token * 2 * WIDTH
    inside = column < WIDTH
    if INTERLEAVED:
        pair = 2 * first + tl.arange(0, 2 * BLOCK)
        pairs = tl.load(both + row + pair, pair < 2 * WIDTH, 0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(pairs, [BLOCK, 2]))
    else:
        gate = tl.load(both + row + column, inside, 0.0).to(tl.float32)
        up = tl.load(both + row + WIDTH + column, inside, 0.0).to(tl.float32)
    if LIMIT is not None:
        gate_is_free, up_is_free = gate <= LIMIT, tl.abs(up) <= LIMIT
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    up += UP_OFFSET
    opening = tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate))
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
        grad_gate = grad * up * opening * (1 + gate * (1 - opening) * (SLOPE + 3 * CUBIC * gate * gate))
        grad_up = grad * gate * opening
        if LIMIT is not None:
            grad_gate, grad_up = tl.where(gate_is_free, grad_gate, 0.0), tl.where(up_is_free, grad_up, 0.0)
        if INTERLEAVED:
            tl.store(
                grad_both + row + pair, tl.reshape(tl.join(grad_gate, grad_up), [2 * BLOCK]), pair < 2 * WIDTH
            )
        else:
            tl.store(grad_both + row + column, grad_gate, inside)
            tl.store(grad_both + row + WIDTH + column, grad_up, inside)
        written = tl.maximum(tl.abs(grad_gate), tl.abs(grad_up))
    if maxima is not None:
        tl.store(maxima + tl.program_id(0), tl.max(tl.abs(written)))


def _launch(
    kind: Activation, both: Tensor, result: Tensor, grad_both: Any, weights: Tensor | None, quantize: Any
) -> tuple[Tensor, Tensor | None]:
    width = result.shape[-1]
    rows, blocks = result.numel() // width, triton.cdiv(width, _BLOCK)
    maxima = both.new_empty(rows, blocks, dtype=torch.float32) if quantize else None
    weight_grads = None if weights is None or grad_both is None else weights.new_empty(rows, blocks)
    if rows:
        formula = kind.slope, kind.cubic, kind.up_offset, kind.limit, kind.is_interleaved
        _glu[(rows * blocks,)](
            both, result, grad_both, maxima, weights, weight_grads, width, _BLOCK, *formula
        )
    written = result if grad_both is None else grad_both
    return written if maxima is None else quantize(written, maxima.max()), weight_grads


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, both: Tensor, weights: Tensor | None, kind: Activation, quantize: Any, quantize_grad: Any
    ) -> Tensor:
        both, ctx.kind, ctx.quantize = both.contiguous(), kind, quantize_grad
        ctx.save_for_backward(both, weights)
        result = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
        return _launch(kind, both, result, None, weights, quantize)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        both, weights = ctx.saved_tensors
        grad_both, parts = _launch(
            ctx.kind, both, grad.contiguous(), torch.empty_like(both), weights, ctx.quantize
        )
        return grad_both, None if parts is None else parts.sum(1), None, None, None


def glu(both: Tensor, kind: Activation, quantize: Any = None, quantize_grad: Any = None) -> Tensor:
    """`quantize(values, largest magnitude)` makes the FP8 tensor that the next linear layer takes."""
    return _Glu.apply(both, None, kind, quantize, quantize_grad)


def weighted_glu(both: Tensor, kind: Activation, weights: Tensor) -> Tensor:
    return _Glu.apply(both, weights.contiguous(), kind, None, None)
