"""The memory-bound steps around the experts' products, and the gradient of their weights."""

import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends.kernels.tiles import fitted

# The fastest of those tried on an H100. STEP is how many of an expert's rows a loop takes at once.
_GRADIENT_TILES = {"OUT_TILE": 128, "IN_TILE": 256, "STEP": 64, "num_warps": 8, "num_stages": 4}


@triton.jit
def _sum_rows(  # type: ignore[no-untyped-def]
    rows, places, sums, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full([BLOCK], 0.0, tl.float32)
    for choice in tl.static_range(COUNT):
        place = tl.load(places + token * COUNT + choice)
        total += tl.load(rows + place * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(sums + token * WIDTH + column, total, column < WIDTH)


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    (tokens, count), width = places.shape, rows.shape[1]
    sums, block = rows.new_empty(tokens, width), min(triton.next_power_of_2(width), 2048)
    if tokens:
        _sum_rows[tokens, triton.cdiv(width, block)](
            rows.contiguous(), places.contiguous(), sums, count, width, block
        )
    return sums


@triton.jit
def _add_grouped_gradient(  # type: ignore[no-untyped-def]
    total, grads, rows, ends, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    OUT_TILE: tl.constexpr, IN_TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """It adds straight into the fp32 gradient. torch's product would first write a bf16 one."""
    expert = tl.program_id(2)
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if start == stop:
        return
    outputs = tl.program_id(1) * OUT_TILE + tl.arange(0, OUT_TILE)
    inputs = tl.program_id(0) * IN_TILE + tl.arange(0, IN_TILE)
    is_output, is_input, step = outputs < OUTPUTS, inputs < INPUTS, tl.arange(0, STEP)[:, None]
    grads += start.to(tl.int64) * OUTPUTS + step * OUTPUTS + outputs[None, :]
    rows += start.to(tl.int64) * INPUTS + step * INPUTS + inputs[None, :]
    result = tl.full([OUT_TILE, IN_TILE], 0.0, tl.float32)
    for first in range(start, stop, STEP):
        is_row = step < stop - first
        grad = tl.load(grads, is_row & is_output[None, :], 0.0)
        row = tl.load(rows, is_row & is_input[None, :], 0.0)
        result = tl.dot(tl.trans(grad), row, result)
        grads += STEP * OUTPUTS
        rows += STEP * INPUTS
    total += (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs[None, :]
    # Only this program adds here. The atomic form just lets it go on without waiting for the old values.
    tl.atomic_add(total, result, is_output[:, None] & is_input[None, :], sem="relaxed")


def add_grouped_gradient(total: Tensor, grads: Tensor, rows: Tensor, ends: Tensor) -> None:
    experts, outputs, inputs = total.shape
    tiles = fitted(_GRADIENT_TILES, 0, 2 * (_GRADIENT_TILES["OUT_TILE"] + _GRADIENT_TILES["IN_TILE"]))
    grid = triton.cdiv(inputs, tiles["IN_TILE"]), triton.cdiv(outputs, tiles["OUT_TILE"]), experts
    if len(rows):
        _add_grouped_gradient[grid](
            total, grads.contiguous(), rows.contiguous(), ends, outputs, inputs, **tiles
        )
