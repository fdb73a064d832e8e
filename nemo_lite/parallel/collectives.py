"""Collectives of our own. One that autograd sees through states its backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_lite.support.errors import NemoLiteError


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


def on_first_rank[T](action: Callable[[], T], group: dist.ProcessGroup) -> T:
    """Act once. Every rank gets the result, or the error."""
    outcome: list[Any] = [None]
    if group.rank() == 0:
        try:
            outcome[0] = action()
        except (NemoLiteError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
