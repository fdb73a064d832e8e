"""The experts' products. They read each row from its token, and only the device knows the number of rows.

torch's grouped product needs the rows copied into order, and outside Hopper and data-centre Blackwell it is a
loop on the host.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from nemo_lite.backends.base import Rows
from nemo_lite.backends.kernels.rope import power_of_2
from nemo_lite.backends.kernels.tiles import fitted, has_copy_engine, multiprocessors

# The fastest of those tried on an H100. A program makes ROWS by COLUMNS results, and loops in STEPs.
TILES = {
    "product": {"ROWS": 128, "COLUMNS": 256, "STEP": 64, "num_warps": 8, "num_stages": 4},
    "few rows": {"ROWS": 16, "COLUMNS": 128, "STEP": 128, "num_warps": 4, "num_stages": 3},
    "gradient": {"ROWS": 128, "COLUMNS": 256, "STEP": 64, "num_warps": 8, "num_stages": 4},
    # Gathered rows are the slower to read, so they get a tile's shorter side.
    "gradient of gathered inputs": {"ROWS": 256, "COLUMNS": 128, "STEP": 64, "num_warps": 8, "num_stages": 4},
}
_FEW_ROWS = 16  # For an average expert. Up to here the product takes as long as reading the weights.


@triton.jit
def _sum_rows(  # type: ignore[no-untyped-def]
    rows,
    places,
    ends,
    sums,
    LAST: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, stop = tl.full([BLOCK], 0.0, tl.float32), tl.load(ends + LAST)
    for choice in tl.static_range(COUNT):
        place = tl.load(places + token * COUNT + choice)
        width = tl.where(place < stop, WIDTH, 0)  # Triton's interpreter cannot broadcast a scalar as a mask.
        total += tl.load(rows + place * WIDTH + column, column < width, 0.0).to(tl.float32)
    tl.store(sums + token * WIDTH + column, total, column < WIDTH)


def sum_rows(rows: Tensor, places: Tensor, ends: Tensor) -> Tensor:
    (tokens, count), width = places.shape, rows.shape[1]
    sums, block = rows.new_empty(tokens, width), min(triton.next_power_of_2(width), 2048)
    if tokens:
        _sum_rows[tokens, triton.cdiv(width, block)](
            rows.contiguous(), places, ends, sums, len(ends) - 1, count, width, block
        )
    return sums


@triton.jit
def _add_product(  # type: ignore[no-untyped-def]
    result, values, row, matrix, column, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BY_OUTPUT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """result + values[row] · matrix[:, column]. With BY_OUTPUT, the matrix lies as [OUTPUTS, INPUTS]."""
    inner = tl.arange(0, STEP)
    values += row[:, None] * INPUTS + inner[None, :]
    matrix += (
        inner[:, None] + column[None, :] * INPUTS if BY_OUTPUT else inner[:, None] * OUTPUTS + column[None, :]
    )
    for first in range(0, INPUTS, STEP):
        is_input = inner < (STEP if INPUTS % STEP == 0 else INPUTS - first)
        left = tl.load(values, is_input[None, :], 0.0)
        right = tl.load(matrix, is_input[:, None] & (column < OUTPUTS)[None, :], 0.0)
        result = tl.dot(left, right, result)
        values += STEP
        matrix += STEP if BY_OUTPUT else STEP * OUTPUTS
    return result


@triton.jit
def _grouped_product(  # type: ignore[no-untyped-def]
    values, tokens, matrices, narrow, factors, outputs, ends, EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BY_OUTPUT: tl.constexpr,
    RANK: tl.constexpr, FACTOR_BY_OUTPUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    number = tl.arange(0, power_of_2(EXPERTS))
    stops = tl.load(ends + number, number < EXPERTS, 0)
    starts = tl.load(ends + number - 1, (number > 0) & (number < EXPERTS), 0)
    counts = (stops - starts + ROWS - 1) // ROWS  # Each expert's tiles of rows.
    down, last_tiles = tl.sum(counts), tl.cumsum(counts)
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    for work in range(tl.program_id(0), down * across, tl.num_programs(0)):
        # Eight tiles of rows go through the columns together, so that both sides stay in the cache.
        height = tl.minimum(down - work // (8 * across) * 8, 8)
        tile = work // (8 * across) * 8 + work % (8 * across) % height
        column = work % (8 * across) // height * COLUMNS + tl.arange(0, COLUMNS)
        expert = tl.sum((last_tiles <= tile).to(tl.int32))
        first = tl.sum(tl.where(number == expert, starts + (tile - last_tiles + counts) * ROWS, 0))
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        stop = tl.load(ends + expert)
        known = tl.minimum(row, stop - 1)  # Rows past the expert's end repeat its last, and are not stored.
        result = _add_product(
            tl.full([ROWS, COLUMNS], 0.0, tl.float32),
            values, known if tokens is None else tl.load(tokens + known),
            matrices + expert.to(tl.int64) * INPUTS * OUTPUTS, column, INPUTS, OUTPUTS, BY_OUTPUT, STEP,
        )  # fmt: skip
        if narrow is not None:
            factor = factors + expert.to(tl.int64) * RANK * OUTPUTS
            result = _add_product(result, narrow, known, factor, column, RANK, OUTPUTS, FACTOR_BY_OUTPUT, 16)
        is_real = (row < stop)[:, None] & (column < OUTPUTS)[None, :]
        tl.store(outputs + row[:, None] * OUTPUTS + column[None, :], result, is_real)


@cache
def _tiles(kind: str, **sizes: int) -> dict[str, Any]:
    """An adapter's factors are so thin that they get smaller tiles."""
    tiles = TILES[kind]
    tiles = tiles | {name: min(tiles[name], max(triton.next_power_of_2(n), 16)) for name, n in sizes.items()}
    if tiles["ROWS"] * tiles["COLUMNS"] < 128 * 128:
        tiles["num_warps"] = 4
    return fitted(tiles, 0, 2 * (tiles["ROWS"] + tiles["COLUMNS"]))


def grouped_product(
    rows: Rows, matrices: Tensor, ends: Tensor, update: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    (experts, inputs, outputs), count = matrices.shape, rows.count
    narrow, factors = update or (None, matrices)
    tiles = _tiles("few rows" if count <= _FEW_ROWS * experts else "product", COLUMNS=outputs, STEP=inputs)
    most = (count // tiles["ROWS"] + min(experts, count)) * -(-outputs // tiles["COLUMNS"])
    # No more programs start than run at once, as many would find no rows. Each goes on to further tiles.
    at_once = multiprocessors() * (1 if tiles["num_warps"] == 8 else 4)
    results = rows.values.new_empty(count, outputs)
    if count:
        _grouped_product[(min(most, at_once),)](
            *rows, matrices, narrow, factors, results, ends, experts, inputs, outputs,
            not matrices.is_contiguous(), factors.shape[1], not factors.is_contiguous(), **tiles,
        )  # fmt: skip
    return results


@triton.jit
def _read_rows(  # type: ignore[no-untyped-def]
    values, tokens, first, stop, left, WIDTH: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr
):
    """STEP rows from `first`, and their COUNT columns from `left`. Rows from `stop` on are zeros."""
    if isinstance(values, tl.tensor_descriptor):
        return load_ragged(values, 0, stop, [first, left])
    else:
        row, column = first + tl.arange(0, STEP), left + tl.arange(0, COUNT)
        place = row.to(tl.int64) if tokens is None else tl.load(tokens + row, row < stop, 0)
        is_real = (row < stop)[:, None] & (column < WIDTH)[None, :]
        return tl.load(values + column[None, :] + place[:, None] * WIDTH, is_real, 0.0)


@triton.jit
def _add_grouped_gradient(  # type: ignore[no-untyped-def]
    total, grads, grad_tokens, values, tokens, ends, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """It adds straight into the fp32 gradient. torch's product would first write a bf16 one."""
    expert = tl.program_id(2)
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if start == stop:
        return
    top, left = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    result = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for first in range(start, stop, STEP):
        grad = _read_rows(grads, grad_tokens, first, stop, top, OUTPUTS, ROWS, STEP)
        value = _read_rows(values, tokens, first, stop, left, INPUTS, COLUMNS, STEP)
        result = tl.dot(tl.trans(grad), value, result)
    outputs, inputs = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    total += (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs[None, :]
    # Only this program adds here. The atomic form just lets it go on without waiting for the old values.
    tl.atomic_add(total, result, (outputs < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :], sem="relaxed")


def _is_aligned(values: Tensor) -> bool:
    """Only rows that start at multiples of 16 bytes are sure to be fetched in the background."""
    return values.shape[1] % 8 == 0 and values.data_ptr() % 16 == 0


def _readable(rows: Rows, step: int, columns: int) -> tuple[Any, Tensor | None]:
    """Wide rows that lie in order go as a descriptor, so that the GPU's copy engine fetches them."""
    values, tokens = rows
    if tokens is None and columns >= 128 and _is_aligned(values) and has_copy_engine():
        return create_ragged_descriptor(values, [step, columns]), None
    return values, tokens


def add_grouped_gradient(total: Tensor, grads: Rows, rows: Rows, ends: Tensor) -> None:
    experts, outputs, inputs = total.shape
    kind = "gradient" if rows.tokens is None else "gradient of gathered inputs"
    tiles = _tiles(kind, ROWS=outputs, COLUMNS=inputs)
    if any(side.tokens is not None and _is_aligned(side.values) for side in (grads, rows)):
        # Triton spends half of the stages on reading the rows' places ahead of the rows.
        tiles = tiles | {"num_stages": 2 * tiles["num_stages"] - 1}
    grid = triton.cdiv(inputs, tiles["COLUMNS"]), triton.cdiv(outputs, tiles["ROWS"]), experts
    if rows.count:
        sides = (
            *_readable(grads, tiles["STEP"], tiles["ROWS"]),
            *_readable(rows, tiles["STEP"], tiles["COLUMNS"]),
        )
        _add_grouped_gradient[grid](total, *sides, ends, outputs, inputs, **tiles)
