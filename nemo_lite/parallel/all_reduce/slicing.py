"""How two-shot divides a message among the ranks, on the CPU and on the GPU."""

from typing import NamedTuple

from nemo_lite.support.numbers import round_up

# This counts elements. Aligned slices share no cache line, and a GPU reads them 16 bytes at a time.
ALIGNMENT = 64


class Slice(NamedTuple):
    owner: int  # This rank sums the slice.
    start: int
    stop: int


def slices(length: int, ranks: int, rank: int) -> list[Slice]:
    """Equal slices that cover a message. The last ones may reach, or lie, past its end.

    The list starts with this rank's own slice, so that the ranks do not all read one peer at once.
    """
    width = round_up(length, ranks * ALIGNMENT) // ranks
    owners = [(rank + step) % ranks for step in range(ranks)]
    return [Slice(owner, owner * width, (owner + 1) * width) for owner in owners]
