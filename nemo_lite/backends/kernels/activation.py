"""The gated activation of an MLP, which under FP8 also finds the largest magnitude of what it writes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.families.layers import Activation

_BLOCK = 1024
_MOST_PROGRAMS = 2**14  # For the experts, most of whose rows may be unused. Each then takes several.


@triton.jit
def _glu(  # type: ignore[no-untyped-def]
    gates, ups, result, grad_gates, grad_ups, largest, weights, weight_grads, places, ends,
    LAST: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SLOPE: tl.constexpr, CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr, LIMIT: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Without `ups`, the rows of `gates` hold both. In the backward pass `result` holds its own gradient."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    apart: tl.constexpr = WIDTH if ups is None else 0
    count = tl.num_programs(0) if ends is None else tl.load(ends + LAST) * blocks
    for number in range(tl.program_id(0), count, tl.num_programs(0)):
        token, first = tl.cast(number // blocks, tl.int64), number % blocks * BLOCK
        column, row = first + tl.arange(0, BLOCK), token * (WIDTH + apart)
        inside = column < WIDTH
        if INTERLEAVED:
            pair = 2 * first + tl.arange(0, 2 * BLOCK)
            pairs = tl.load(gates + row + pair, pair < 2 * WIDTH, 0.0).to(tl.float32)
            gate, up = tl.split(tl.reshape(pairs, [BLOCK, 2]))
        else:
            gate = tl.load(gates + row + column, inside, 0.0).to(tl.float32)
            up = tl.load((gates if ups is None else ups) + row + apart + column, inside, 0.0).to(tl.float32)
        if LIMIT is not None:
            gate_is_free, up_is_free = gate <= LIMIT, tl.abs(up) <= LIMIT
            gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        up += UP_OFFSET
        opening = tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate))
        written = gate * opening * up
        if grad_gates is not None:
            grad = tl.load(result + token * WIDTH + column, inside, 0.0).to(tl.float32)
        if weights is not None:
            place = tl.load(places + token)
            weight = tl.load(weights + place)
            if grad_gates is not None:
                tl.store(weight_grads + place * blocks + number % blocks, tl.sum(grad * written))
                grad *= weight
            written *= weight
        if (
            grad_gates is None or weights is not None
        ):  # The experts do not keep the result, but make it again.
            tl.store(result + token * WIDTH + column, written, inside)
        if grad_gates is not None:
            grad_gate = grad * up * opening * (1 + gate * (1 - opening) * (SLOPE + 3 * CUBIC * gate * gate))
            grad_up = grad * gate * opening
            if LIMIT is not None:
                grad_gate, grad_up = (
                    tl.where(gate_is_free, grad_gate, 0.0),
                    tl.where(up_is_free, grad_up, 0.0),
                )
            if INTERLEAVED:
                both = tl.reshape(tl.join(grad_gate, grad_up), [2 * BLOCK])
                tl.store(grad_gates + row + pair, both, pair < 2 * WIDTH)
            else:
                tl.store(grad_gates + row + column, grad_gate, inside)
                tl.store((grad_gates if ups is None else grad_ups) + row + apart + column, grad_up, inside)
            written = tl.maximum(tl.abs(grad_gate), tl.abs(grad_up))
        if largest is not None:
            tl.atomic_max(largest, tl.max(tl.abs(written)), sem="relaxed")


def _launch(
    kind: Activation,
    inputs: Any,
    result: Tensor,
    grads: Any,
    quantize: Any = None,
    weighting: Any = (None,) * 4,
) -> Tensor:
    """`inputs` and `grads` are pairs, and `weighting` is the kernel's four tensors from `weights` on."""
    width, ends = result.shape[-1], weighting[-1]
    count = result.numel() // width * triton.cdiv(width, _BLOCK)
    # It starts above zero, as a scale is divided by it.
    largest = result.new_full((1,), 1e-30, dtype=torch.float32) if quantize else None
    programs, last = (count, None) if ends is None else (min(count, _MOST_PROGRAMS), len(ends) - 1)
    if programs:
        block = min(triton.next_power_of_2(width), _BLOCK)
        formula = kind.slope, kind.cubic, kind.up_offset, kind.limit, kind.is_interleaved
        _glu[(programs,)](
            *inputs, result, *grads, largest, *weighting, last, width, block, *formula,
            num_warps=max(block // 256, 1),
        )  # fmt: skip
    written = result if grads[0] is None else grads[0]
    return written if largest is None else quantize(written, largest)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Any, kind: Activation, quantize: Any, quantize_grad: Any
    ) -> Tensor:
        ctx.kind, ctx.quantize = kind, quantize_grad
        ctx.save_for_backward(gate, up)
        result = gate.new_empty(*gate.shape[:-1], gate.shape[-1] // (2 if up is None else 1))
        return _launch(kind, (gate, up), result, (None, None), quantize)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [None if each is None else torch.empty_like(each) for each in inputs]
        return _launch(ctx.kind, inputs, grad.contiguous(), grads, ctx.quantize), grads[1], None, None, None


def glu(both: Tensor, kind: Activation, quantize: Any = None, quantize_grad: Any = None) -> Tensor:
    """`quantize(values, largest magnitude)` makes the FP8 tensor that the next linear layer takes."""
    return _Glu.apply(both.contiguous(), None, kind, quantize, quantize_grad)


def glu_of_parts(gate: Tensor, up: Tensor, kind: Activation) -> Tensor:
    return _Glu.apply(gate.contiguous(), up.contiguous(), kind, None, None)


def weighted_glu(both: Tensor, kind: Activation, weights: Tensor, places: Tensor, ends: Tensor) -> Tensor:
    result = both.new_empty(len(both), both.shape[1] // 2)
    return _launch(kind, (both, None), result, (None, None), None, (weights, None, places, ends))


def weighted_glu_gradients(
    both: Tensor, grad: Tensor, kind: Activation, weights: Tensor, places: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    parts = weights.new_zeros(*weights.shape, triton.cdiv(grad.shape[1], _BLOCK))
    _launch(kind, (both, None), grad, (both, None), None, (weights, parts, places, ends))
    return grad, both, parts.sum(2) if parts.shape[2] > 1 else parts.squeeze(2)
