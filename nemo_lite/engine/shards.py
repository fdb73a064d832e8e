"""The parts of the parameters that this rank updates, and their optimizer state."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from nemo_lite.backends.master import Master
from nemo_lite.config.schema import OptimSettings
from nemo_lite.engine.frozen import Span
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up

MOMENTS = ("exp_avg", "exp_avg_sq")
_ALIGNMENT = 256  # bytes


@dataclass(eq=False)
class Shard:
    """The values `start` to `stop` of a parameter, which this rank updates for its DP and CP peers."""

    parameter: Any
    start: int
    stop: int
    moments: dict[str, Tensor]  # Frozen values have none.
    remainder: Tensor | None = None  # A weight that is in fp32 or frozen is its own master.

    @cached_property
    def weight(self) -> Tensor:
        return self.parameter.data.view(-1)[self.start : self.stop]

    @cached_property
    def grad(self) -> Tensor:
        return self.parameter.main_grad.view(-1)[self.start : self.stop]

    @cached_property
    def master(self) -> Any:
        return self.weight if self.remainder is None else Master(self.weight, self.remainder)


class Shards(list[Shard]):
    """The state is made now, so a checkpoint can be loaded into it and step 1 needs no more memory."""

    def __init__(
        self, wrapped: Any, settings: OptimSettings, frozen_spans: Callable[[Any], Sequence[Span]]
    ) -> None:
        trained = []
        for parameter, first, last in _owned_ranges(wrapped):
            frozen = frozen_spans(parameter)
            edges = {first, last, *(edge for span in frozen for edge in span if first < edge < last)}
            for start, stop in pairwise(sorted(edges)):
                self.append(Shard(parameter, start, stop, {}))
                if not any(low <= start < high for low, high in frozen):
                    trained.append(self[-1])
        moment = torch.bfloat16 if settings.moments == "bf16" else torch.float32
        rounded = [shard for shard in trained if shard.weight.dtype == torch.bfloat16]
        wanted = [(shard.weight, moment) for shard in trained for _ in MOMENTS]
        wanted += [(shard.weight, torch.int16) for shard in rounded]
        self.is_on_host = settings.offload and any(shard.weight.is_cuda for shard in trained)
        zeros = self._pinned_zeros(wanted) if self.is_on_host else _zeros(wanted)
        for shard in trained:
            shard.moments = {name: next(zeros) for name in MOMENTS}
        for shard in rounded:
            shard.remainder = next(zeros)

    def _pinned_zeros(self, wanted: list[tuple[Tensor, torch.dtype]]) -> Iterator[Tensor]:
        """Host memory that a GPU's kernel can address. torch's own would be rounded up to a power of two."""
        sizes = [round_up(len(like) * dtype.itemsize, _ALIGNMENT) for like, dtype in wanted]
        needed = sum(sizes) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if needed > (held := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise NemoLiteError(
                f"optim.offload needs {needed / 2**30:.0f} GiB of this node's {held / 2**30:.0f} GiB of "
                "memory. Set optim.moments=bf16, or use more nodes."
            )
        memory = torch.zeros(sum(sizes), dtype=torch.uint8)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0))
        weakref.finalize(self, _unpin, memory).atexit = False
        for start, (like, dtype) in zip(accumulate(sizes, initial=0), wanted, strict=False):
            yield memory[start : start + len(like) * dtype.itemsize].view(dtype)


def _zeros(wanted: list[tuple[Tensor, torch.dtype]]) -> Iterator[Tensor]:
    return (torch.zeros_like(like, dtype=dtype) for like, dtype in wanted)


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _owned_ranges(wrapped: Any) -> Iterator[tuple[Any, int, int]]:
    """Megatron's DDP gives each rank an equal part of every bucket, which may begin within a parameter."""
    for buffer in wrapped.buffers + wrapped.expert_parallel_buffers:
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:
            size = len(bucket.grad_data) // group.size()
            low, high = group.rank() * size, (group.rank() + 1) * size
            for parameter, (start, stop) in bucket.param_to_index.items():
                if max(low, start) < min(high, stop):
                    yield parameter, max(low, start) - start, min(high, stop) - start
