"""Draw tokens, with their log-probabilities and the entropies, in one read of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_lite.backends import torch_decoding

_BLOCK = 2048
_MIX_FIRST, _MIX_SECOND = tl.constexpr(torch_decoding.MIX_FIRST), tl.constexpr(torch_decoding.MIX_SECOND)
_GOLDEN = tl.constexpr(torch_decoding.GOLDEN)


@triton.jit
def _mix(bits):  # type: ignore[no-untyped-def]
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _MIX_FIRST
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * _MIX_SECOND
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit(do_not_specialize_on_alignment=["first_keys", "second_keys"])
def _best_of_block(  # type: ignore[no-untyped-def]
    logits, floors, first_keys, second_keys, counts, found, stride, size, temperature,
    SAMPLES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """It writes the best score, that score's token, and the block's log-sum-exp and mean logit."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    raw = tl.load(logits + row * stride + token, token < size, -float("inf")).to(tl.float32)
    scaled = raw / temperature
    scores = scaled
    if SAMPLES:
        first = _mix(tl.load(first_keys + row).to(tl.int32) + tl.load(counts + row).to(tl.int32) * _GOLDEN)
        second = _mix(tl.load(second_keys + row).to(tl.int32) ^ first)
        bits = _mix(_mix(token + first) ^ second) & 0x7FFFFFFF
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * (1 / 2147483648), 1 - 1 / 16777216)
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))  # -log(1 - x) loses its digits near 0.
        scores -= tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))
    if floors is not None:
        scores = tl.where(raw < tl.load(floors + row), -float("inf"), scores)
    top = tl.maximum(tl.max(scaled), -1e30)
    best, target = tl.max(scores), found + (row * tl.num_programs(1) + tl.program_id(1)) * 4
    tl.store(target, best)
    tl.store(target + 1, tl.min(tl.where(scores == best, token, size - 1)).to(tl.float32))
    weights = tl.exp(scaled - top)
    total = tl.sum(weights)
    tl.store(target + 2, top + tl.log(total))
    tl.store(target + 3, tl.sum(weights * tl.maximum(scaled, -1e30)) / tl.maximum(total, 1.0))


@triton.jit
def _best_of_row(  # type: ignore[no-untyped-def]
    logits, found, tokens, log_probs, entropies, stride, size, blocks, temperature, BLOCKS: tl.constexpr
):
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    source, inside = found + (row * blocks + block) * 4, block < blocks
    scores, totals = tl.load(source, inside, -float("inf")), tl.load(source + 2, inside, -float("inf"))
    candidates = tl.load(source + 1, inside, 0.0).to(tl.int32)
    token = tl.min(tl.where(inside & (scores == tl.max(scores)), candidates, size - 1))
    top = tl.max(totals)
    scaled = tl.load(logits + row * stride + token).to(tl.float32) / temperature
    tl.store(tokens + row, token)
    total = top + tl.log(tl.sum(tl.exp(totals - top)))
    tl.store(log_probs + row, scaled - total)
    tl.store(entropies + row, tl.sum(tl.exp(totals - total) * (total - tl.load(source + 3, inside, 0.0))))


def draw(
    logits: Tensor, floors: Tensor | None, keys: Tensor, counts: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, size), divisor = logits.shape, float(temperature or 1)
    blocks = triton.cdiv(size, _BLOCK)
    found = logits.new_empty(rows, blocks, 4, dtype=torch.float32)
    drawn = counts.new_empty(rows), found.new_empty(rows), found.new_empty(rows)
    _best_of_block[rows, blocks](
        logits, floors, *keys, counts, found, logits.stride(0), size, divisor, temperature > 0, _BLOCK
    )
    _best_of_row[(rows,)](
        logits, found, *drawn, logits.stride(0), size, blocks, divisor, triton.next_power_of_2(blocks)
    )
    return drawn
