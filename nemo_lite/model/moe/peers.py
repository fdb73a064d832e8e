"""Where the tokens of this rank's experts come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Pending = Callable[[], Tensor]  # It has the device wait for an exchange, and gives the result.


class Alone:
    """The tokens are here already, and all their choices are this rank's experts."""

    def routes(self, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """All tokens' choices, numbered from this rank's first expert, and their weights."""
        return choices, weights.contiguous()

    def gather(self, values: Tensor) -> Pending:
        return values.contiguous

    def scatter(self, values: Tensor) -> Pending:
        return values.contiguous


@dataclass
class Peers(Alone):
    """Every rank gets all tokens, and each token's rank gets the sum of their results.

    No size depends on the routers' choices, so the host never waits for the device. The gathered tokens are
    not kept. Each layer's backward pass starts to gather those of the layer before, while it still has work.
    """

    group: Any
    first_expert: int
    own: int  # This rank's tokens.
    most: int  # Those of the rank with the most.
    earlier: "Peers | None" = None
    _kept: Tensor | None = None
    _arriving: Pending | None = None

    def keep(self, tokens: Tensor) -> None:
        self._kept = tokens.detach()

    def prefetch(self) -> None:
        if self._kept is not None:
            self._arriving, self._kept = self.gather(self._kept), None

    def kept(self) -> Tensor:
        """All ranks' tokens, once more."""
        self.prefetch()
        arriving, self._arriving = self._arriving, None
        assert arriving is not None
        return arriving()

    def routes(self, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        weights, choices = self.gather(torch.cat([weights, choices], 1), -1)().chunk(2, 1)
        # Padding and the earlier ranks' experts come out negative, and so wrap around to the end.
        return (choices - self.first_expert) % 2**15, weights.contiguous()

    def gather(self, values: Tensor, padding: float = 0) -> Pending:
        if self.own < self.most:
            values = F.pad(values, (0, 0, 0, self.most - self.own), value=padding)
        whole = values.new_empty(self.most * self.group.size(), values.shape[1])
        work = dist.all_gather_into_tensor(whole, values.contiguous(), group=self.group, async_op=True)
        return lambda: _after(work, whole)

    def scatter(self, values: Tensor) -> Pending:
        sums = values.new_empty(self.most, values.shape[1])
        work = dist.reduce_scatter_tensor(sums, values, group=self.group, async_op=True)
        return lambda: _after(work, sums[: self.own])


def _after(work: Any, result: Tensor) -> Tensor:
    work.wait()
    return result
