"""What the CPU and the GPU version have in common."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_lite.parallel.all_reduce.base import DTYPES
from nemo_lite.parallel.all_reduce.slicing import Slice
from nemo_lite.parallel.collectives import gather_objects


class Transport(Protocol):
    """Both algorithms, in place on a flat tensor. Building one is collective."""

    def one_shot(self, tensor: Tensor) -> None: ...
    def two_shot(self, tensor: Tensor, slices: Sequence[Slice]) -> None: ...
    def check(self) -> None: ...
    def close(self) -> None: ...


class Unavailable(Exception):
    """The ranks cannot share memory. Every rank raises it, with the same reason."""


def agree(obstacle: str | None, group: ProcessGroup) -> None:
    """Give up on all ranks if any met an obstacle: a rank that fell back alone would hang the rest."""
    for reason in gather_objects(obstacle, group):
        if reason:
            raise Unavailable(reason)


class DoubleBuffer:
    """Two buffers for each rank, which calls use in turn.

    That saves a barrier at the end of a call. A rank writes to call n's buffer again in call n + 2,
    after the barrier of call n + 1, and a peer only reaches that barrier when it has left call n.
    """

    def __init__(self, memory_of_ranks: Sequence[Tensor]) -> None:
        self._turn = 0
        self._views = {
            (turn, dtype): tuple(memory.chunk(2)[turn].view(dtype) for memory in memory_of_ranks)
            for turn in (0, 1)
            for dtype in DTYPES
        }

    def take(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The buffers of the next call, in rank order."""
        self._turn ^= 1
        return self._views[self._turn, dtype]
