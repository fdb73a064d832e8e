"""The softmax over the vocabulary, on a chunk of logits and with no copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def capped(values, CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    """cap · tanh(values / cap), where tanh(x) = 2 · sigmoid(2x) - 1."""
    if CAP is not None:
        values = CAP * (2 * tl.sigmoid(values * (2 / CAP)) - 1)
    return values


@triton.jit
def _log_sum_exp(  # type: ignore[no-untyped-def]
    logits, result, WIDTH: tl.constexpr, REAL: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    largest, shift, total = -float("inf"), -float("inf"), 0.0
    for start in range(0, REAL, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.where(column < REAL, values, -float("inf"))))
        values = tl.where(column < REAL, capped(values, CAP), -float("inf"))
        larger = capped(largest, CAP)
        total = total * tl.exp(shift - larger) + tl.sum(tl.exp(values - larger))
        shift = larger
    tl.store(result + row, shift + tl.log(total))
    tl.store(result + tl.num_programs(0) + row, largest)


def log_sum_exp(logits: Tensor, real: int, cap: float | None = None) -> Tensor:
    result = logits.new_empty(2, len(logits), dtype=torch.float32)
    _log_sum_exp[(len(logits),)](logits, result, logits.shape[1], real, cap, 8192, num_warps=8)
    return result


@triton.jit(do_not_specialize_on_alignment=["totals", "columns", "gradients"])
def _logit_gradients(  # type: ignore[no-untyped-def]
    logits, totals, columns, gradients,
    WIDTH: tl.constexpr, REAL: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    place = logits + row * WIDTH + column
    values = capped(tl.load(place, column < WIDTH).to(tl.float32), CAP)
    slope = tl.where(column == tl.load(columns + row), 1.0, 0.0) - tl.exp(values - tl.load(totals + row))
    if CAP is not None:
        slope *= 1 - values * values * (1 / CAP / CAP)
    tl.store(place, tl.where(column < REAL, slope * tl.load(gradients + row), 0.0), column < WIDTH)


def logit_gradients(
    logits: Tensor, real: int, total: Tensor, columns: Tensor, gradients: Tensor, cap: float | None = None
) -> Tensor:
    (rows, width), block = logits.shape, 2048
    _logit_gradients[(rows * triton.cdiv(width, block),)](
        logits, total, columns, gradients, width, real, cap, block
    )
    return logits
