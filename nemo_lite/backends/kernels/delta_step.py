"""One token's step of the delta rule. It reads and writes each state once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 32


@triton.jit(do_not_specialize_on_alignment=["seats"])
def _step(  # type: ignore[no-untyped-def]
    query, key, value, log_decays, writes, states, seats, mixed, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    q = tl.load(query + head // GROUP * KEY + row, row < KEY, 0.0).to(tl.float32)[:, None]
    k = tl.load(key + head // GROUP * KEY + row, row < KEY, 0.0).to(tl.float32)[:, None]
    v = tl.load(value + head * VALUE + column, column < VALUE, 0.0).to(tl.float32)
    matrix = tl.load(seats + head // HEADS) * HEADS + head % HEADS
    at = states + (matrix * KEY + row[:, None]) * VALUE + column[None, :]
    inside = (row < KEY)[:, None] & (column < VALUE)[None, :]
    state = tl.load(at, inside, 0.0) * tl.exp(tl.load(log_decays + head))
    state += k * ((v - tl.sum(k * state, 0)) * tl.load(writes + head).to(tl.float32))[None, :]
    tl.store(at, state, inside)
    tl.store(mixed + head * VALUE + column, tl.sum(q * state, 0) * scale, column < VALUE)


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    writes: Tensor,
    states: Tensor,
    seats: Tensor,
) -> Tensor:
    (tokens, heads, width), (_, key_heads, size) = value.shape, key.shape
    inputs = [each.contiguous() for each in (query, key, value, log_decays, writes)]
    mixed = torch.empty_like(inputs[2])
    _step[tokens * heads, triton.cdiv(width, _COLUMNS)](
        *inputs, states, seats, mixed, size**-0.5,
        heads, heads // key_heads, size, width, triton.next_power_of_2(size), _COLUMNS,
    )  # fmt: skip
    return mixed
