"""AdamW in one pass, which also clips the gradient and rounds the weight that the model uses.

It moves 28 bytes a parameter. torch's fused kernel, with the passes before and after it, moves about 55.
Offloaded state is read and written where it lies in host memory, so the link carries both ways at once.
"""

from collections.abc import Iterable

import triton
import triton.language as tl

from nemo_lite.backends.base import AdamStep, AdamTensors
from nemo_lite.backends.master import Master

_BLOCK = 512  # That is four values a thread in both types, so none is reordered through shared memory.


@triton.jit
def _store_moment(place, value, inside, dither):  # type: ignore[no-untyped-def]
    if place.dtype.element_ty == tl.bfloat16:
        value = ((value.to(tl.int32, bitcast=True) + dither) & -65536).to(tl.float32, bitcast=True)
    tl.store(place, value, inside)


@triton.jit(do_not_specialize=["dither"])
def _adam(  # type: ignore[no-untyped-def]
    weight, remainder, grad, exp_avg, exp_avg_sq, count, dither,
    grad_factor, mean_rate, square_rate, step_size, root_factor, eps, decay, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    value, gradient = tl.load(weight + at, inside, 0.0).to(tl.float32), tl.load(grad + at, inside, 0.0)
    if remainder is not None:  # As in `Master`.
        bits = value.to(tl.int32, bitcast=True) + tl.load(remainder + at, inside, 0)
        value = tl.where(value == 0, value, bits.to(tl.float32, bitcast=True))
    gradient *= grad_factor
    mean = tl.load(exp_avg + at, inside, 0.0).to(tl.float32)
    square = tl.load(exp_avg_sq + at, inside, 0.0).to(tl.float32)
    mean += mean_rate * (gradient - mean)
    square += square_rate * (gradient * gradient - square)
    # One subtraction: on its own, a decay of 1e-7 would be lost in the rounding of the weight.
    value -= step_size * mean / (tl.sqrt(square) * root_factor + eps) + decay * value
    _store_moment(exp_avg + at, mean, inside, dither)
    _store_moment(exp_avg_sq + at, square, inside, dither)
    if remainder is not None:
        bits = tl.where(value == value, value.to(tl.int32, bitcast=True), 0x7FC00000)  # The usual NaN.
        tl.store(remainder + at, bits.to(tl.int16), inside)
        value = (bits - bits.to(tl.int16)).to(tl.float32, bitcast=True)
    tl.store(weight + at, value, inside)


def update(shards: Iterable[AdamTensors], step: AdamStep) -> None:
    beta1, beta2 = step.betas
    numbers = (
        1 / step.grad_divisor,
        1 - beta1,
        1 - beta2,
        step.lr / (1 - beta1**step.number),
        (1 - beta2**step.number) ** -0.5,
        step.eps,
        step.lr * step.weight_decay,
    )
    for master, *others in shards:
        parts = (master.weight, master.remainder) if isinstance(master, Master) else (master, None)
        count = master.numel()
        _adam[(triton.cdiv(count, _BLOCK),)](
            *parts, *others, count, step.dither, *map(float, numbers), _BLOCK
        )
