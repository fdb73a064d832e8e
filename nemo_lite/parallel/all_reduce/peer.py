"""`parallel.all_reduce=custom`: picks one-shot, two-shot or the native collective for each call."""

import math
import socket
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_lite.parallel.all_reduce.base import DTYPES, AllReduce, self_check
from nemo_lite.parallel.all_reduce.cpu import CpuTransport
from nemo_lite.parallel.all_reduce.slicing import slices
from nemo_lite.parallel.all_reduce.transport import Transport, Unavailable
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up

MAX_RANKS = 8
MAX_BUFFER_BYTES = 1 << 30  # The kernels index with 32 bits.
PAGE_BYTES = 4096


class PeerAllReduce(AllReduce):
    """Sums over memory that the ranks of one node share: in fp32, in rank order, to the same bits."""

    def __init__(
        self, one_shot_max_bytes: int = 256 << 10, buffer_bytes: int = 32 << 20, timeout_seconds: float = 600
    ) -> None:
        for name, value, least in (
            ("one_shot_max_bytes", one_shot_max_bytes, 0),
            ("buffer_bytes", buffer_bytes, PAGE_BYTES),
        ):
            if type(value) is not int or not least <= value <= MAX_BUFFER_BYTES:
                raise NemoLiteError(
                    f"parallel.all_reduce.{name} must be a whole number from {least} to "
                    f"{MAX_BUFFER_BYTES}, not {value!r}."
                )
        if type(timeout_seconds) not in (int, float) or not 0 < timeout_seconds < math.inf:
            raise NemoLiteError(
                f"parallel.all_reduce.timeout_seconds must be a positive number, not {timeout_seconds!r}."
            )
        self.one_shot_max_bytes = one_shot_max_bytes
        self.buffer_bytes = buffer_bytes
        self.timeout_seconds = timeout_seconds
        self._transport: Transport | None = None
        self._why_no_transport = "not set up"
        self._advised_bytes = 0

    def setup(self, group: ProcessGroup, device: torch.device) -> None:
        self._rank, self._ranks, self._device_type = group.rank(), group.size(), device.type
        try:
            self._transport = self._connect(group, device)
        except Unavailable as reason:
            self._why_no_transport = str(reason)
            console.warn(f"The custom all-reduce leaves every call to the native one: {reason}.")
            return
        # Each algorithm is checked with a message whose length is no multiple of its block.
        sizes = (min(4100, self.one_shot_max_bytes), self.one_shot_max_bytes + 4100)
        self_check(self, group, device, [min(size, self.buffer_bytes) for size in sizes])

    def all_reduce(self, tensor: Tensor) -> bool:
        if refusal := self._refusal(tensor):
            self.last_route = refusal
            return False
        assert self._transport is not None
        # Like the native collective, stay invisible to autograd: `detach` would share the version counter.
        data = tensor.data
        # Strides may differ by rank, so they must not decide the route.
        dense = data.contiguous()
        if dense.nbytes <= self.one_shot_max_bytes:
            self.last_route = "one-shot"
            self._transport.one_shot(dense.view(-1))
        else:
            self.last_route = "two-shot"
            self._transport.two_shot(dense.view(-1), slices(dense.numel(), self._ranks, self._rank))
        if dense is not data:
            data.copy_(dense)
        return True

    def check(self) -> None:
        if self._transport is not None:
            self._transport.check()

    def teardown(self) -> None:
        if self._transport is not None:
            self._transport.close()
            self._transport = None

    def _connect(self, group: ProcessGroup, device: torch.device) -> Transport:
        if not 2 <= group.size() <= MAX_RANKS:
            raise Unavailable(f"group size outside 2 to {MAX_RANKS}")
        if len(set(gather_objects(_node(), group))) > 1:
            raise Unavailable("several nodes")
        capacity = round_up(self.buffer_bytes, PAGE_BYTES)
        if device.type == "cpu":
            return CpuTransport(group, capacity, self.timeout_seconds)
        if device.type == "cuda":
            from nemo_lite.parallel.all_reduce.cuda import CudaTransport  # This imports Triton.

            return CudaTransport(group, device, capacity, self.timeout_seconds)
        raise Unavailable(f"no kernels for {device.type}")

    def _refusal(self, tensor: Tensor) -> str | None:
        if self._transport is None:
            return self._why_no_transport
        if tensor.dtype not in DTYPES:
            return f"dtype {tensor.dtype}"
        if tensor.layout != torch.strided:
            return "sparse tensor"
        if tensor.device.type != self._device_type:
            return "another device"
        if tensor.nbytes > self.buffer_bytes:
            self._warn_of_small_buffer(tensor.nbytes)
            return "over the buffer"
        # A replay would repeat the captured call's buffer and barrier number.
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return "CUDA graph capture"
        return None

    def _warn_of_small_buffer(self, size: int) -> None:
        """A run tries its largest micro-batch before the first step, so the warnings come at the start."""
        if self._advised_bytes < size <= MAX_BUFFER_BYTES:
            self._advised_bytes = 1 << (size - 1).bit_length()
            console.warn(
                f"A sum of {size:,} bytes is over the custom all-reduce's buffer of {self.buffer_bytes:,}, "
                "so such sums go to the native one; the end of the run counts them. To serve them, set "
                "'parallel.all_reduce={_target_: nemo_lite.plugins.PeerAllReduce, "
                f"buffer_bytes: {self._advised_bytes}}}'."
            )


def _node() -> tuple[str, str]:
    """Containers on different machines can share a host name, and cloned machines a boot id."""
    return socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text()
