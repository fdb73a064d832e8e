"""Distillation's divergence, with no copy of either model's logits. `torch_divergence.py` has the maths."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends.kernels.softmax import capped
from nemo_lite.backends.torch_divergence import Logits

_PER_ROW = ["totals", "their_totals", "largest", "their_largest", "own_kl", "upstream"]


@triton.jit
def _mixture(ours, theirs, BETA: tl.constexpr, LOG_ODDS: tl.constexpr):  # type: ignore[no-untyped-def]
    """log M is log S + log(1 - β) + softplus(log T - log S + the log-odds of β)."""
    if BETA == 0:
        mixture = ours
    elif BETA == 1:
        mixture = theirs
    else:
        gap = theirs - ours + LOG_ODDS
        mixture = ours + tl.maximum(gap, 0.0) + tl.log((1 - BETA) * (1 + tl.exp(-tl.abs(gap))))
    return mixture


@triton.jit(do_not_specialize_on_alignment=_PER_ROW[:4])
def _sums(  # type: ignore[no-untyped-def]
    logits, totals, largest, their_logits, their_totals, their_largest, result,
    WIDTH: tl.constexpr, CAP: tl.constexpr, THEIR_WIDTH: tl.constexpr, THEIR_CAP: tl.constexpr,
    REAL: tl.constexpr, BETA: tl.constexpr, LOG_ODDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    total, their_total = tl.load(totals + row), tl.load(their_totals + row)
    best, their_best = tl.load(largest + row), tl.load(their_largest + row)
    own_kl, their_kl = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    agreeing = tl.zeros([BLOCK], tl.float32)
    for start in range(0, REAL, BLOCK):
        column = start + tl.arange(0, BLOCK)
        is_real = column < REAL
        raw = tl.load(logits + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        their_raw = tl.load(their_logits + row * THEIR_WIDTH + column, column < THEIR_WIDTH, 0.0).to(
            tl.float32
        )
        ours, theirs = capped(raw, CAP) - total, capped(their_raw, THEIR_CAP) - their_total
        mixture = _mixture(ours, theirs, BETA, LOG_ODDS)
        if BETA != 0:
            own_kl += tl.where(is_real, tl.exp(ours) * (ours - mixture), 0.0)
        if BETA != 1:
            their_kl += tl.where(is_real, tl.exp(theirs) * (theirs - mixture), 0.0)
        agreeing += tl.where(is_real & (raw >= best) & (their_raw >= their_best), 1.0, 0.0)
    tl.store(result + row, tl.sum(own_kl))
    tl.store(result + tl.num_programs(0) + row, tl.sum(their_kl))
    tl.store(result + 2 * tl.num_programs(0) + row, tl.sum(agreeing))


@triton.jit(do_not_specialize_on_alignment=_PER_ROW[:2] + _PER_ROW[4:])
def _logit_gradients(  # type: ignore[no-untyped-def]
    logits, totals, their_logits, their_totals, own_kl, upstream,
    WIDTH: tl.constexpr, CAP: tl.constexpr, THEIR_WIDTH: tl.constexpr, THEIR_CAP: tl.constexpr,
    REAL: tl.constexpr, BETA: tl.constexpr, LOG_ODDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    place = logits + row * WIDTH + column
    values = capped(tl.load(place, column < WIDTH, 0.0).to(tl.float32), CAP)
    their_raw = tl.load(their_logits + row * THEIR_WIDTH + column, column < THEIR_WIDTH, 0.0).to(tl.float32)
    ours, theirs = values - tl.load(totals + row), capped(their_raw, THEIR_CAP) - tl.load(their_totals + row)
    if BETA == 0:
        slope = tl.exp(ours) - tl.exp(theirs)
    else:
        slope = tl.exp(ours) * (ours - _mixture(ours, theirs, BETA, LOG_ODDS) - tl.load(own_kl + row))
        if BETA != 1:
            slope *= 1 - BETA
    if CAP is not None:
        slope *= 1 - values * values * (1 / CAP / CAP)
    tl.store(place, tl.where(column < REAL, slope * tl.load(upstream + row), 0.0), column < WIDTH)


def _constants(student: Logits, teacher: Logits, real: int, beta: float) -> tuple[Any, ...]:
    log_odds = math.log(beta / (1 - beta)) if 0 < beta < 1 else 0.0
    return student.values.shape[1], student.cap, teacher.values.shape[1], teacher.cap, real, beta, log_odds


def sums(student: Logits, teacher: Logits, real: int, beta: float) -> Tensor:
    result = student.values.new_empty(3, len(student.values), dtype=torch.float32)
    constants = _constants(student, teacher, real, beta)
    _sums[(result.shape[1],)](*student[:3], *teacher[:3], result, *constants, 4096, num_warps=8)
    return result


def logit_gradients(
    student: Logits, teacher: Logits, real: int, beta: float, own_kl: Tensor, upstream: Tensor
) -> Tensor:
    (rows, width), block = student.values.shape, 2048
    _logit_gradients[(rows * triton.cdiv(width, block),)](
        *student[:2], *teacher[:2], own_kl, upstream, *_constants(student, teacher, real, beta), block
    )
    return student.values
