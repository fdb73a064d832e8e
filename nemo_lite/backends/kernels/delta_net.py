"""The steps before and after the delta rule. Each reads its columns straight from the fused projection.

A program takes one head of TILE tokens. flash-linear-attention has such kernels too, but it compiles and
tunes them again as the number of tokens changes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends.torch_delta_net import LENGTH_EPS

_TILE = 32


@triton.jit
def _tile(tokens, SIZE: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's tokens [TILE, 1] and columns [1, BLOCK], and which of those columns and values exist."""
    token = (tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    within = tl.arange(0, BLOCK)[None, :]
    return token, tl.program_id(0) * SIZE + within, within < SIZE, (token < tokens) & (within < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _convolve(  # type: ignore[no-untyped-def]
    inputs, filters, positions, result, grad_sums, filter_grads, tokens,
    STRIDE: tl.constexpr, TAPS: tl.constexpr, EPS: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """With `EPS`, heads get a length of one. In the backward pass `result` holds the result's gradient."""
    token, column, is_column, inside = _tile(tokens, SIZE, BLOCK, TILE)
    position = tl.load(positions + token, token < tokens, 0)
    inputs += token * STRIDE + column
    sums = tl.full([TILE, BLOCK], 0.0, tl.float32)
    for back in tl.static_range(TAPS):
        tap = tl.load(filters + (TAPS - 1 - back) * WIDTH + column, is_column, 0.0).to(tl.float32)
        sums += tap * tl.load(inputs - back * STRIDE, inside & (position >= back), 0.0).to(tl.float32)
    opening = tl.sigmoid(sums)
    head = sums * opening
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(head * head, 1) + EPS)[:, None]
        head *= scale
    if grad_sums is None:
        tl.store(result + token * WIDTH + column, head, inside)
    else:
        grad = tl.load(result + token * WIDTH + column, inside, 0.0).to(tl.float32)
        if EPS is not None:
            grad = (grad - head * tl.sum(grad * head, 1)[:, None]) * scale
        grad *= opening * (1 + sums * (1 - opening))
        tl.store(grad_sums + token * WIDTH + column, grad, inside)
        if filter_grads is not None:
            filter_grads += tl.program_id(1).to(tl.int64) * TAPS * WIDTH + column
            for back in tl.static_range(TAPS):
                seen = tl.load(inputs - back * STRIDE, inside & (position >= back), 0.0).to(tl.float32)
                tl.store(filter_grads + (TAPS - 1 - back) * WIDTH, tl.sum(grad * seen, 0)[None, :], is_column)


@triton.jit(do_not_specialize=["tokens"])
def _convolve_back(  # type: ignore[no-untyped-def]
    grad_sums, filters, positions, grad_inputs, tokens, TAPS: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, column, is_column, inside = _tile(tokens, SIZE, BLOCK, TILE)
    total = tl.full([TILE, BLOCK], 0.0, tl.float32)
    for ahead in tl.static_range(TAPS):
        sees_it = tl.load(positions + token + ahead, token + ahead < tokens, -1) >= ahead
        tap = tl.load(filters + (TAPS - 1 - ahead) * WIDTH + column, is_column, 0.0).to(tl.float32)
        total += tap * tl.load(grad_sums + (token + ahead) * WIDTH + column, inside & sees_it, 0.0)
    tl.store(grad_inputs + token * WIDTH + column, total, inside)


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(  # type: ignore[no-untyped-def]
    heads, gates, gain, result, grad_heads, grad_gates, gain_grads, eps, tokens, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """In the backward pass `result` holds the result's gradient."""
    token, column, is_column, inside = _tile(tokens, SIZE, BLOCK, TILE)
    at = token * WIDTH + column
    unit = tl.load(heads + at, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + token * STRIDE + column, inside, 0.0).to(tl.float32)
    weight = tl.load(gain + tl.arange(0, BLOCK)[None, :], is_column, 0.0).to(tl.float32)
    scale, opening = tl.rsqrt(tl.sum(unit * unit, 1) / SIZE + eps)[:, None], tl.sigmoid(gate)
    unit *= scale
    if grad_heads is None:
        tl.store(result + at, unit * weight * gate * opening, inside)
    else:
        grad = tl.load(result + at, inside, 0.0).to(tl.float32)
        tl.store(grad_gates + at, grad * unit * weight * opening * (1 + gate * (1 - opening)), inside)
        grad *= gate * opening
        tl.store(gain_grads + tl.program_id(1) * WIDTH + column, tl.sum(grad * unit, 0)[None, :], is_column)
        grad *= weight
        tl.store(grad_heads + at, (grad - unit * tl.sum(grad * unit, 1)[:, None] / SIZE) * scale, inside)


def _launch(kernel: Any, like: Tensor, *arguments: Any, **constants: Any) -> None:
    tokens, heads, size = like.shape
    sizes = {"WIDTH": heads * size, "SIZE": size, "BLOCK": triton.next_power_of_2(size), "TILE": _TILE}
    kernel[heads, triton.cdiv(tokens, _TILE)](*arguments, tokens, **constants, **sizes)


def _for_each_tile(like: Tensor, *shape: int) -> Tensor:
    """Each tile's share of a parameter's gradient. Summing them afterwards keeps the order fixed."""
    return like.new_empty(triton.cdiv(len(like), _TILE), *shape, dtype=torch.float32)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, filters: Tensor, positions: Tensor, normalizes: bool) -> Tensor:
        taps, result = filters.T.contiguous(), inputs.new_empty(inputs.shape)
        ctx.constants = {
            "STRIDE": inputs.stride(0),
            "TAPS": len(taps),
            "EPS": LENGTH_EPS if normalizes else None,
        }
        _launch(_convolve, inputs, inputs, taps, positions, result, None, None, **ctx.constants)
        ctx.save_for_backward(inputs, taps, positions)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, taps, positions = ctx.saved_tensors
        grad_sums, grad_inputs = inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)
        shares = _for_each_tile(inputs, *taps.shape) if ctx.needs_input_grad[1] else None
        _launch(
            _convolve, inputs, inputs, taps, positions, grad.contiguous(), grad_sums, shares, **ctx.constants
        )
        _launch(_convolve_back, inputs, grad_sums, taps, positions, grad_inputs, TAPS=len(taps))
        return grad_inputs, None if shares is None else shares.sum(0).T.to(taps.dtype), None, None


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, gates: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.eps, result = eps, torch.empty_like(heads)
        _launch(_gated_norm, heads, heads, gates, gain, result, None, None, None, eps, STRIDE=gates.stride(0))
        ctx.save_for_backward(heads, gates, gain)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        heads, gates, gain = ctx.saved_tensors
        grads = torch.empty_like(heads), torch.empty_like(heads), _for_each_tile(heads, *heads.shape[1:])
        _launch(
            _gated_norm, heads, heads, gates, gain, grad.contiguous(), *grads, ctx.eps, STRIDE=gates.stride(0)
        )
        return *grads[:2], grads[2].sum((0, 1)).to(gain.dtype), None


def convolve(inputs: Tensor, filters: Tensor, positions: Tensor, normalizes: bool) -> Tensor:
    return _Convolution.apply(inputs, filters, positions, normalizes)


def gated_norm(heads: Tensor, gates: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _GatedNorm.apply(heads.contiguous(), gates, gain, eps)
