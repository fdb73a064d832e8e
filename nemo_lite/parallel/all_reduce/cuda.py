"""One-shot and two-shot between GPUs: sets up peer memory and launches the kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_lite.parallel.all_reduce import kernels
from nemo_lite.parallel.all_reduce.slicing import Slice
from nemo_lite.parallel.all_reduce.transport import DoubleBuffer, agree
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support.errors import NemoLiteError

FLAG_BYTES = kernels.BLOCKS.value * kernels.MAX_RANKS.value * 4
FIRST_BARRIER = 1


class CudaTransport:
    def __init__(
        self, group: ProcessGroup, device: torch.device, capacity: int, timeout_seconds: float
    ) -> None:
        self._rank = group.rank()
        self._global_ranks = dist.get_process_group_ranks(group)
        self._timeout_ms = min(math.ceil(timeout_seconds * 1000), 2**31 - 1)
        self._stream = torch.cuda.current_stream(device)
        self._barrier = FIRST_BARRIER

        agree(None if _reaches_peers(group, self._stream.device) else "no peer access", group)
        size = FLAG_BYTES + 2 * capacity
        self._memory, self._handle = _share(group, self._stream.device, size)
        memory = [self._handle.get_buffer(rank, (size,), torch.uint8) for rank in range(group.size())]
        self._buffers = DoubleBuffer([of_rank[FLAG_BYTES:] for of_rank in memory])
        self._flag_table = torch.tensor([of_rank.data_ptr() for of_rank in memory], device=device)
        self._missing = torch.zeros(1, dtype=torch.int32, device=device)
        self._memory[:FLAG_BYTES].view(torch.int32).fill_(_wrapped(self._barrier - 1))
        # No peer may raise a flag here before they are reset.
        self._stream.synchronize()
        agree(None, group)

    def one_shot(self, tensor: Tensor) -> None:
        self._launch(kernels.one_shot, tensor, self._buffers.take(tensor.dtype), barriers=1)

    def two_shot(self, tensor: Tensor, slices: Sequence[Slice]) -> None:
        buffers = self._buffers.take(tensor.dtype)
        owners = tuple(buffers[part.owner] for part in slices)
        starts = tuple(part.start for part in slices)
        width = slices[0].stop - slices[0].start
        self._launch(kernels.two_shot, tensor, buffers, owners, starts, width, barriers=2)

    def check(self) -> None:
        with torch.cuda.stream(self._stream):
            missing = int(self._missing)
        if missing:
            raise NemoLiteError(
                f"The all-reduce waited for rank {self._global_ranks[missing - 1]}, "
                f"which did not arrive within {self._timeout_ms / 1000:g} seconds."
            )

    def close(self) -> None:
        # Peers that still read this rank's buffer hold their own reference to it.
        self._stream.synchronize()

    def _launch(
        self, kernel: Any, tensor: Tensor, buffers: tuple[Tensor, ...], *slicing: Any, barriers: int
    ) -> None:
        # Calls share buffers and flags, so they run in order even if they come on different streams.
        stream = torch.cuda.current_stream(tensor.device)
        if stream != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream
        kernel[(kernels.BLOCKS.value,)](
            tensor,
            tensor.numel(),
            *slicing,
            buffers,
            buffers[self._rank],
            self._flag_table,
            self._missing,
            self._rank,
            self._barrier,
            self._timeout_ms,
            num_warps=kernels.THREADS.value // 32,
            enable_fp_fusion=False,  # There is nothing to fuse, but Triton warns if this is left open.
        )
        self._barrier = _wrapped(self._barrier + barriers)


def _wrapped(number: int) -> int:
    """As an int32 holds it."""
    return (number + 2**31) % 2**32 - 2**31


def _reaches_peers(group: ProcessGroup, device: torch.device) -> bool:
    # Indices depend on each process's CUDA_VISIBLE_DEVICES; UUIDs do not.
    visible = [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]
    own = visible[device.index]
    return all(
        uuid == own or (uuid in visible and torch.cuda.can_device_access_peer(device, visible.index(uuid)))
        for uuid in gather_objects(own, group)
    )


def _share(group: ProcessGroup, device: torch.device, size: int) -> tuple[Tensor, Any]:
    def on_all_ranks(function: Any, *args: Any, **kwargs: Any) -> Any:
        result, obstacle = None, None
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            obstacle = f"no symmetric memory ({first_line})"
        agree(obstacle, group)
        return result

    memory = on_all_ranks(symmetric_memory.empty, size, dtype=torch.uint8, device=device)
    return memory, on_all_ranks(symmetric_memory.rendezvous, memory, group)
