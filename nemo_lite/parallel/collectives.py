"""Collectives of our own. One that autograd sees through states its backward."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_lite.support.errors import NemoLiteError

_FAILED, _WORKING, _DONE = range(3)  # The ranks vote for the least of their states.
_SECONDS_BETWEEN_VOTES = 1


class FirstRankFailed(RuntimeError):
    """The other ranks get this in place of an error that might not pickle."""


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def sum_over(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sum forward, identity backward: every rank goes on to the same loss, and it counts once."""
    return part if group.size() == 1 or part.numel() == 0 else _Sum.apply(part, group)


def gather_objects(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


@contextmanager
def without_timeout(group: dist.ProcessGroup) -> Iterator[None]:
    """The ranks leave this block together, however long one of them takes. The block must not use `group`.

    A thread of each rank keeps voting on whether all are done, so no single wait is long. A rank that has
    died stops voting, and so still ends the others.
    """
    if group.size() == 1:  # An export enters this block for each tensor, and a thread is slow to start.
        yield
        return
    state, has_left = _WORKING, threading.Event()

    def vote() -> None:
        while True:
            has_left.wait(_SECONDS_BETWEEN_VOTES)
            dist.all_reduce(least := torch.tensor(state), dist.ReduceOp.MIN, group)
            if least != _WORKING:
                return

    with ThreadPoolExecutor(1) as voter:
        try:
            voting = voter.submit(vote)
            yield
            state = _DONE
            has_left.set()
            voting.result()
        finally:
            state = _FAILED
            has_left.set()


def on_first_rank[T](action: Callable[[], T], group: dist.ProcessGroup) -> T:
    """Act once, for as long as it takes. Every rank gets the result, or the error."""
    return consume_on_first_rank(lambda _: action(), iter(()), group)


def consume_on_first_rank[T, Item](
    consume: Callable[[Iterator[Item]], T], items: Iterator[Item], group: dist.ProcessGroup
) -> T:
    """`on_first_rank`, for an action that reads items which all ranks make together, one at a time."""
    outcome: list[Any] = [None]
    failure: Exception | None = None
    is_in_step = True
    with ExitStack() as waiting:

        def in_step() -> Iterator[Item]:
            """The ranks meet before each item, as the collectives that make it do have a timeout."""
            nonlocal is_in_step
            waiting.close()
            try:
                for item in items:
                    waiting.enter_context(without_timeout(group))
                    yield item
                    waiting.close()
            except Exception:
                is_in_step = False  # The others are in a collective that this rank has left.
                raise
            waiting.enter_context(without_timeout(group))

        waiting.enter_context(without_timeout(group))
        stream = in_step()
        if group.rank() == 0:
            try:
                outcome[0] = consume(stream)
            except Exception as error:
                if not is_in_step:
                    raise
                is_plain = isinstance(error, NemoLiteError | OSError)
                failure, outcome[0] = error, error if is_plain else FirstRankFailed(repr(error))
        for _ in stream:  # The other ranks make every item, even if the first has stopped reading.
            pass
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if isinstance(outcome[0], Exception):
        raise failure or outcome[0]
    return outcome[0]
