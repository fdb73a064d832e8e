"""The first rank of a large job runs alone, and its links are simulated.

Every peer is taken to hold what this rank holds, so a collective only copies local values. It also keeps a
stream busy for as long as the links would take, so a collective that nothing overlaps costs its whole time.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_lite.commands.plan.links import exchange_seconds, ring_seconds
from nemo_lite.launch.placement import Placement


class Transfer:
    """What an asynchronous collective returns."""

    def __init__(self, done: Any = None) -> None:
        self.done = done

    def wait(self, *_: Any) -> bool:
        if self.done is not None:
            torch.cuda.current_stream().wait_event(self.done)
        return True


class SimulatedLinks:
    """Its public methods have the names and the arguments of those of `torch.distributed`."""

    def __init__(self, node_size: int) -> None:
        self.are_free = False
        self.seconds = 0.0  # What the collectives so far would have taken.
        self._node_size, self._last = node_size, Transfer()

    def replace_torchs(self, world_size: int) -> None:
        """For the rest of the process. Megatron must not be imported yet, as it keeps torch's functions."""
        os.environ.update(Placement(world_size=world_size).as_env())
        dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
        new_group = dist.new_group
        vars(dist).update(
            new_group=lambda ranks=None, *_, **__: new_group(ranks, backend="fake"),
            barrier=lambda *_, **__: None,
            broadcast_object_list=lambda *_, **__: None,
            all_gather_object=self.all_gather_object,
            all_reduce=self.all_reduce,
            all_gather_into_tensor=self.all_gather_into_tensor,
            all_gather_single=self.all_gather_into_tensor,
            reduce_scatter_tensor=self.reduce_scatter_tensor,
            reduce_scatter_single=self.reduce_scatter_tensor,
            all_to_all_single=self.all_to_all_single,
            _coalescing_manager=self._coalescing,
        )

    def all_gather_object(self, objects: list[Any], own: Any, group: Any = None) -> None:
        objects[:] = [own] * len(objects)

    def all_reduce(self, tensor: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
        return self._take(ring_seconds(*self._members(group), 2 * tensor.nbytes), tensor, async_op)

    def all_gather_into_tensor(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        _copy(output_tensor.view(dist.get_world_size(group), -1), input_tensor.reshape(1, -1))
        return self._take(ring_seconds(*self._members(group), output_tensor.nbytes), output_tensor, async_op)

    def reduce_scatter_tensor(
        self, output: Tensor, input: Tensor, op: Any = None, group: Any = None, async_op: bool = False
    ) -> Any:
        _copy(output.view(-1), input.reshape(-1)[: output.numel()])
        return self._take(ring_seconds(*self._members(group), input.nbytes), input, async_op)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        _copy(output, input)
        return self._take(exchange_seconds(*self._members(group), input.nbytes), input, async_op)

    @contextmanager
    def _coalescing(self, *_: Any, **__: Any) -> Iterator[Transfer]:
        together = Transfer()
        yield together
        together.done = self._last.done  # Transfers end in their order.

    def _members(self, group: Any) -> tuple[int, int]:
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        return len(ranks), sum(rank < self._node_size for rank in ranks)

    def _take(self, seconds: float, tensor: Tensor, async_op: bool) -> Transfer | None:
        self.seconds += seconds
        self._last = Transfer()
        if seconds and tensor.is_cuda and not self.are_free:
            from nemo_lite.bench.waiting import occupy

            stream = _stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                occupy(seconds)
                self._last.done = stream.record_event()
        if async_op:
            return self._last
        self._last.wait()
        return None


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
        target.data.copy_(source.detach())
