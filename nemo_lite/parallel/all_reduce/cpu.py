"""One-shot and two-shot between processes, over shared memory."""

import mmap
import os
import uuid
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_lite.parallel.all_reduce.cpu_barrier import BARRIER_BYTES, Barrier
from nemo_lite.parallel.all_reduce.slicing import Slice
from nemo_lite.parallel.all_reduce.transport import DoubleBuffer, Unavailable, agree
from nemo_lite.parallel.collectives import gather_objects


class CpuTransport:
    def __init__(self, group: ProcessGroup, capacity: int, timeout_seconds: float) -> None:
        self._rank = group.rank()
        size = BARRIER_BYTES + group.size() * 2 * capacity
        self._file = _open_shared_file(group, size)
        memory = torch.frombuffer(mmap.mmap(self._file, size), dtype=torch.uint8)
        self._buffers = DoubleBuffer(memory[BARRIER_BYTES:].chunk(group.size()))
        self._barrier = Barrier(memory[:BARRIER_BYTES], self._file, group, timeout_seconds)
        dist.barrier(group)

    def one_shot(self, tensor: Tensor) -> None:
        self.check()
        length = tensor.numel()
        buffers = [buffer[:length] for buffer in self._buffers.take(tensor.dtype)]
        buffers[self._rank].copy_(tensor)
        self._barrier.wait()
        _sum_in_order(buffers, out=tensor)

    def two_shot(self, tensor: Tensor, slices: Sequence[Slice]) -> None:
        self.check()
        length = tensor.numel()
        buffers = [buffer[:length] for buffer in self._buffers.take(tensor.dtype)]
        (_, start, stop), *others = slices
        mine = buffers[self._rank]
        # No peer reads this rank's own slice before it is summed, so it need not be copied.
        mine[:start].copy_(tensor[:start])
        mine[stop:].copy_(tensor[stop:])
        self._barrier.wait()
        terms = [(tensor if buffer is mine else buffer)[start:stop] for buffer in buffers]
        # Only the first addition may write over one of its terms.
        total = (tensor if self._rank < 2 else mine)[start:stop]
        _sum_in_order(terms, out=total)
        tensor[start:stop].copy_(total)
        # A sum replaces the next rank's term, whose cache lines this core has just fetched.
        holders = buffers[1:] + buffers[:1]
        holders[self._rank][start:stop].copy_(total)
        self._barrier.wait()
        for owner, start, stop in others:
            tensor[start:stop].copy_(holders[owner][start:stop])

    def check(self) -> None:
        self._barrier.check()

    def close(self) -> None:
        os.close(self._file)


def _sum_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    # torch makes a single addition in fp32 whatever the dtype. More of them need an fp32 total.
    if out.dtype == torch.float32 or len(terms) == 2:
        total = torch.add(terms[0], terms[1], out=out)
    else:
        total = terms[0].float().add_(terms[1])
    for term in terms[2:]:
        total.add_(term)
    if total is not out:
        out.copy_(total)


def _open_shared_file(group: ProcessGroup, size: int) -> int:
    """Open one file in memory on all ranks. It has no path, so it ends with them, even after SIGKILL."""
    name = f"nemo-lite-all-reduce-{uuid.uuid4().hex}"
    file, obstacle = -1, None
    try:
        if group.rank() == 0:
            file = os.memfd_create(name)
            os.ftruncate(file, size)
    except OSError as error:
        obstacle = f"no shared memory ({error.strerror})"
    name, link = gather_objects((name, f"/proc/{os.getpid()}/fd/{file}"), group)[0]
    try:
        if group.rank() != 0:
            # In another container, the same process id is somebody else.
            if name in os.readlink(link):
                file = os.open(link, os.O_RDWR)
            else:
                obstacle = "no shared memory (separate containers)"
    except OSError as error:
        obstacle = f"no shared memory ({error.strerror})"
    try:
        agree(obstacle, group)
    except Unavailable:
        if file >= 0:
            os.close(file)
        raise
    return file
