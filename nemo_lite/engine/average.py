"""A running average of the fp32 master weights, sharded as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_swa_avg_fn

from nemo_lite.engine.adamw import MegatronOptimizer
from nemo_lite.engine.shards import Shard


class WeightAverage:
    """`avg_fn` and `multi_avg_fn` are those of torch's `AveragedModel`. The default is the plain mean."""

    def __init__(
        self,
        optimizer: MegatronOptimizer,
        device: Any = None,
        avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        multi_avg_fn: Callable[[list[Tensor], list[Tensor], Tensor], None] | None = None,
    ) -> None:
        self.updates = 0
        self._optimizer = optimizer
        self._avg_fn, self._multi_avg_fn = avg_fn or get_swa_avg_fn(), multi_avg_fn
        # These hold the average or, while that is in the model, the weights that training goes on from.
        self._spares = {
            shard: torch.zeros_like(shard.grad, device=device)
            for shard in optimizer.shards()
            if shard.moments
        }
        self._is_in_model = False

    def averaged(self, shard: Shard) -> Tensor:
        return shard.master if self._is_in_model else self._spare(shard)

    def current(self, shard: Shard) -> Tensor:
        return self._spare(shard) if self._is_in_model else shard.master

    def _spare(self, shard: Shard) -> Tensor:
        """Frozen values are their own average."""
        return self._spares.get(shard, shard.master)

    def _pairs(self) -> list[tuple[Shard, Tensor]]:
        return [(shard, self._spares[shard]) for shard in self._optimizer.shards() if shard.moments]

    @torch.no_grad()
    def update(self) -> None:
        updates = torch.tensor(self.updates)
        for shard, average in self._pairs():
            values = shard.master.to(average.device)
            if self.updates == 0:
                average.copy_(values)
            elif self._multi_avg_fn is not None:
                self._multi_avg_fn([average], [values], updates)
            else:
                average.copy_(self._avg_fn(average, values, updates))
        self.updates += 1

    @torch.no_grad()
    def use(self, in_model: bool) -> None:
        """Put the average into the model, or take it out. Before the first update there is none to put in."""
        if self.updates == 0 or in_model == self._is_in_model:
            return
        for shard, spare in self._pairs():
            replaced = shard.master.to(spare.device, copy=True)
            shard.master.copy_(spare)
            spare.copy_(replaced)
        self._is_in_model = in_model
        self._optimizer.masters_changed()
