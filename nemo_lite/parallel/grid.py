"""Which ranks form each group: arithmetic only, with no process group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

AXES = ("tp", "cp", "gtp", "dp", "pp")
Groups = list[list[int]]


@dataclass(frozen=True)
class RankGrid:
    ranks: np.ndarray  # It has one dimension for each of AXES.

    @classmethod
    def build(cls, layout: Layout, order: Sequence[str], given: Mapping[Any, Groups]) -> "RankGrid":
        """Keep the `given` axes' groups, and lay the other axes across them in `order`."""
        degrees = layout.degrees
        if len(set(order)) < len(order) or any(degrees[axis] > 1 and axis not in order for axis in AXES):
            raise NemoLiteError(f"parallel.order must name each axis of {layout} once; it is {list(order)}.")
        for axis, groups in given.items():
            _check_partition(axis, groups, degrees[axis], layout.world_size)
        group_of = {axis: {rank: sorted(g) for g in groups for rank in g} for axis, groups in given.items()}
        others = [axis for axis in dict.fromkeys([*order, *AXES]) if axis not in given]

        # A block is what the given axes span from one corner rank; the other axes number the blocks.
        corners = [r for r in range(layout.world_size) if all(of[r][0] == r for of in group_of.values())]
        ranks = corners
        for of in group_of.values():
            ranks = [peer for rank in ranks for peer in of[rank]]
        if sorted(ranks) == list(range(layout.world_size)):
            axes = [*reversed(others), *given]
            shaped = np.array(ranks).reshape([degrees[axis] for axis in axes])
            grid = cls(shaped.transpose([axes.index(axis) for axis in AXES]))
            # torch sorts a group's ranks, so peers agree on their other indices only if every axis ascends.
            ascends = all((np.diff(grid.ranks, axis=dim) > 0).all() for dim in range(len(AXES)))
            if ascends and all(grid.groups(axis) == sorted(map(sorted, given[axis])) for axis in given):
                return grid
        shown = ", ".join(f"{axis}={groups}" for axis, groups in given.items())
        raise NemoLiteError(
            f"The groups {shown} do not form a grid for {layout}. Groups of two axes may share only one "
            "rank, and the peers in a group must have the same place, in rank order, on every other axis."
        )

    def groups(self, *axes: str) -> Groups:
        """The ranks that differ only along `axes`."""
        dims = [AXES.index(axis) for axis in axes]
        size = math.prod(self.ranks.shape[dim] for dim in dims)
        moved = np.moveaxis(self.ranks, dims, range(-len(dims), 0))
        return sorted(sorted(group) for group in moved.reshape(-1, size).tolist())

    def expert_groups(self, layout: Layout) -> dict[str, Groups]:
        """Factor each stage's ranks again. Neighbours share an expert first, and then a copy of them all."""
        stages = np.array(self.groups("tp", "cp", "gtp", "dp")).reshape(
            layout.pp, -1, layout.ep, layout.expert_tp
        )
        return {
            "expert_tp": stages.reshape(-1, layout.expert_tp).tolist(),
            "ep": stages.swapaxes(2, 3).reshape(-1, layout.ep).tolist(),
            "experts": stages.reshape(-1, layout.expert_ranks).tolist(),
            "expert_dp": np.moveaxis(stages, 1, 3).reshape(-1, stages.shape[1]).tolist(),
        }


def _check_partition(axis: str, groups: Groups, degree: int, world_size: int) -> None:
    ranks = [rank for group in groups for rank in group]
    faults = {
        f"each must hold {degree} rank(s), the {axis} degree": any(len(group) != degree for group in groups),
        f"there are only ranks 0 to {world_size - 1}": any(rank >= world_size for rank in ranks),
        "they overlap": len(set(ranks)) < len(ranks),
        f"they leave out rank(s) {sorted(set(range(world_size)) - set(ranks))}": len(ranks) < world_size,
    }
    for fault, applies in faults.items():
        if applies:
            raise NemoLiteError(f"The {axis} groups {groups} cannot work: {fault}.")
