"""A process group that offers its sums to a plugin. Megatron and Transformer Engine need no patch."""

import re
from collections import Counter
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import AllreduceOptions, Backend, ProcessGroup, ReduceOp, Store, Work

from nemo_lite.parallel.all_reduce.base import AllReduce

# The names of the collectives that no plugin sees. torch's versions spell them in several ways.
_OTHER_COLLECTIVE = re.compile(r"gather|scatter|all_?to_?all|broadcast|barrier|^send|^recv|^reduce$")


class RoutedGroup(ProcessGroup):
    """Stands in for `group`, whose back ends it shares. The plugin is set up on `group` itself.

    It is a real `ProcessGroup` and not a proxy, because Transformer Engine passes the TP group to C++.
    """

    def __init__(self, group: ProcessGroup, plugin: AllReduce) -> None:
        # torch 2.11 refuses a subclass the constructor that also takes the store.
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self.group = group
        self.plugin = plugin
        self.counts: Counter[str] = Counter()
        self.bound_device_id = group.bound_device_id
        default_type = Backend.backend_type_map.get(group.name(), ProcessGroup.BackendType.CUSTOM)
        self._set_default_backend(default_type)
        for device in group._device_types:
            # A back end's own name does not give its type: in torch 2.15 an NCCL group holds "nccl2".
            backend = group._get_backend(device)
            backend_type = ProcessGroup.BackendType.GLOO if backend.name() == "gloo" else default_type
            self._register_backend(device, backend_type, backend)
        # Inherited ones would keep the GIL, and deadlock with a gloo thread that needs it to free a tensor.
        for name in filter(_OTHER_COLLECTIVE.search, vars(ProcessGroup)):
            setattr(self, name, getattr(group, name))

    # torch.distributed finds a group's ranks and back end in dictionaries that are keyed by the group.
    def __hash__(self) -> int:
        return hash(self.group)

    def __eq__(self, other: object) -> bool:
        return other is self or self.group == other

    def get_group_store(self) -> Store:
        return self.group.get_group_store()

    def allreduce(self, tensors: list[Tensor], opts: AllreduceOptions | None = None) -> Work:  # type: ignore[override]
        opts = opts or AllreduceOptions()
        if opts.reduceOp != ReduceOp.SUM:
            reason = "not a sum"
        elif len(tensors) != 1:
            reason = "several tensors"
        elif self.plugin.all_reduce(tensors[0]):
            self.counts[self.plugin.last_route or type(self.plugin).__name__] += 1
            return _Done(tensors)
        else:
            reason = self.plugin.last_route or "declined"
        self.counts[f"native: {reason}"] += 1
        return self.group.allreduce(tensors, opts)

    def allreduce_coalesced(self, *args: Any, **kwargs: Any) -> Work:
        self.counts["native: several tensors"] += 1
        return self.group.allreduce_coalesced(*args, **kwargs)

    def report(self) -> str:
        """How many calls took each way."""
        ways = ", ".join(f"{count:,} {way}" for way, count in self.counts.most_common())
        return f"All-reduce calls on the TP group: {ways or 'none'}."


class _Done(Work):
    """The sum is finished, or queued on the current stream ahead of whatever reads it."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._tensors)
        return future
