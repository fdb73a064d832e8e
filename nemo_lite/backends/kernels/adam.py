"""AdamW in one pass, which also clips the gradient and rounds the weight that the model uses.

It moves 30 bytes a parameter. torch's fused kernel and the copy after it move 34, or 38 when they clip.
"""

import triton
import triton.language as tl

from nemo_lite.backends import torch_layers
from nemo_lite.backends.base import AdamStep, AdamTensors

_BLOCK = 512  # four values a thread in both types, so none is reordered through shared memory
# A smaller tensor takes longer to launch than to update, so those share torch's launches.
WORTH_A_LAUNCH = 2**20


@triton.jit
def _adam(  # type: ignore[no-untyped-def]
    weight, master, grad, exp_avg, exp_avg_sq, count,
    grad_factor, mean_rate, square_rate, step_size, root_factor, eps, decay, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    value, gradient = tl.load(master + at, inside, 0.0), tl.load(grad + at, inside, 0.0) * grad_factor
    mean, square = tl.load(exp_avg + at, inside, 0.0), tl.load(exp_avg_sq + at, inside, 0.0)
    mean += mean_rate * (gradient - mean)
    square += square_rate * (gradient * gradient - square)
    # One subtraction: on its own, a decay of 1e-7 would be lost in the rounding of the weight.
    value -= step_size * mean / (tl.sqrt(square) * root_factor + eps) + decay * value
    tl.store(exp_avg + at, mean, inside)
    tl.store(exp_avg_sq + at, square, inside)
    tl.store(master + at, value, inside)
    tl.store(weight + at, value, inside)


def update(shards: list[AdamTensors], step: AdamStep) -> None:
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
    small = []
    for shard in shards:
        if (count := shard.master.numel()) < WORTH_A_LAUNCH:
            small.append(shard)
        else:
            _adam[(triton.cdiv(count, _BLOCK),)](*shard, count, *map(float, numbers), _BLOCK)
    torch_layers.adam(small, step)
