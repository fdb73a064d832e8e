"""Each token's choices as rows that are sorted by expert. Nothing here waits for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_lite.backends.base import Backend


class Order(NamedTuple):
    """It has room for every row that these experts could get. Those from `ends[-1]` on are unused."""

    ends: Tensor  # [experts]: where each one's rows end.
    choices: Tensor  # Each row's place among the flattened choices.
    tokens: Tensor  # Each row's token.
    places: Tensor  # [T, K]: each choice's row.

    @classmethod
    def of(cls, choices: Tensor, count: int) -> "Order":
        """`choices` is [T, K]. One of `count` or more is not for these experts."""
        (length, chosen), device = choices.shape, choices.device
        # A radix sort takes a pass for each byte of its keys.
        experts, order = choices.short().flatten().sort(stable=True)
        numbers = torch.arange(count, dtype=experts.dtype, device=device)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
        order = order[: length * min(chosen, count)]
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        return cls(ends, order, order // chosen, places.view(length, chosen))

    def spread(self, tokens: Tensor, backend: Backend) -> Tensor:
        return _SumRows.apply(tokens, self.tokens[:, None], self.places, self.ends, backend)

    def collect(self, rows: Tensor, backend: Backend) -> Tensor:
        return _SumRows.apply(rows, self.places, self.tokens[:, None], self.ends, backend)


class _SumRows(torch.autograd.Function):
    """Spreading and collecting are each other's backward pass.

    Both only read, so no sum depends on timing.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, places: Tensor, reverse: Tensor, ends: Tensor, backend: Backend
    ) -> Tensor:
        ctx.reverse, ctx.backend = (reverse, ends), backend
        return backend.sum_rows(rows, places, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.backend.sum_rows(grad, *ctx.reverse), None, None, None, None
