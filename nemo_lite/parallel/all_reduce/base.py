"""What an all-reduce plugin is, and the check that it passes at start-up."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support.errors import NemoLiteError

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class AllReduce(ABC):
    """Sums tensors over one group. `parallel.all_reduce={_target_: ...}` names a subclass."""

    last_route = ""
    """Optional, for the report: the algorithm that took the last call, or why it was declined."""

    def setup(self, group: ProcessGroup, device: torch.device) -> None:
        """Collective. A subclass prepares itself and then calls this, which runs the self-check."""
        self_check(self, group, device, sizes_in_bytes=(4 << 10, 1 << 20))

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> bool:
        """Sum in place, or leave the tensor to the native collective and return False, on all ranks alike."""

    def check(self) -> None:  # noqa: B027
        """Raise `NemoLiteError` if an earlier call failed on the device. Called once a step."""

    def teardown(self) -> None:  # noqa: B027
        """Release what `setup` took. It also runs after errors, so it must not wait for other ranks."""


def self_check(
    plugin: AllReduce, group: ProcessGroup, device: torch.device, sizes_in_bytes: Sequence[int]
) -> None:
    """Compare the plugin with the native collective. If one rank disagrees, all raise."""
    generator = torch.Generator().manual_seed(group.rank())
    # Sums of integers this small are exact in bf16, in any order, so no tolerance is needed.
    bound = max(1, 256 // group.size())
    wrong = []
    for dtype in DTYPES:
        for size in sizes_in_bytes:
            length = size // dtype.itemsize
            native = torch.randint(-bound, bound + 1, (length,), generator=generator).float().to(device)
            ours = native.to(dtype, copy=True)
            dist.all_reduce(native, group=group)
            if plugin.all_reduce(ours) and not torch.equal(ours.float(), native):
                wrong.append(f"rank {dist.get_rank()} has a wrong sum of {length} {dtype} values")
            plugin.check()
    if faults := [found[0] for found in gather_objects(wrong, group) if found]:
        raise NemoLiteError(
            f"{type(plugin).__name__} failed its self-check against the native all-reduce: "
            f"{'; '.join(faults)}. Set parallel.all_reduce=native."
        )
