"""The seconds that the links between GPUs take. Their speeds are assumed, and not measured."""

import math
from dataclasses import dataclass

from nemo_lite.parallel.layout import Layout

# Bytes a second for each GPU: NCCL within a node of H100s, and a 400 Gb/s card that leaves it.
WITHIN_A_NODE, BETWEEN_NODES = 360e9, 45e9
LATENCY = 20e-6


def ring_seconds(ranks: int, on_a_node: int, size: float) -> float:
    """An all-gather or a reduce-scatter, whose whole has `size` bytes."""
    # A ring leaves a node through the cards of all its ranks there.
    speed = WITHIN_A_NODE if on_a_node == ranks else min(WITHIN_A_NODE, on_a_node * BETWEEN_NODES)
    return 0.0 if ranks == 1 else LATENCY + size * (ranks - 1) / ranks / speed


def exchange_seconds(ranks: int, on_a_node: int, size: float) -> float:
    """Each rank deals `size` bytes out to all."""
    per_byte = max((on_a_node - 1) / WITHIN_A_NODE, (ranks - on_a_node) / BETWEEN_NODES) / ranks
    return 0.0 if ranks == 1 else LATENCY + size * per_byte


@dataclass(frozen=True)
class Links:
    node_size: int
    order: tuple[str, ...]  # Neighbouring ranks differ in the first axis.

    def gather(self, layout: Layout, group: str, size: float) -> float:
        return ring_seconds(*self._members(layout, group), size)

    def exchange(self, layout: Layout, size: float) -> float:
        """A rank sends `size` bytes to its tokens' experts."""
        return exchange_seconds(*self._members(layout, "experts"), size)

    def send(self, layout: Layout, size: float) -> float:
        """From one pipeline stage to the next."""
        ranks, on_a_node = self._members(layout, "pp")
        speed = WITHIN_A_NODE if on_a_node == ranks else BETWEEN_NODES
        return 0.0 if ranks == 1 else LATENCY + size / speed

    def _members(self, layout: Layout, group: str) -> tuple[int, int]:
        """How many ranks a group has, and how many of them share a node."""
        if group == "experts":
            return layout.expert_ranks, min(layout.expert_ranks, self.node_size)
        if group == "expert_dp":
            ranks = layout.stage_size // layout.expert_ranks
            return ranks, min(ranks, max(self.node_size // layout.expert_ranks, 1))
        degrees, axes, room, on_a_node = layout.degrees, group.split("_"), self.node_size, 1
        for axis in self.order:
            within = math.gcd(degrees[axis], room)
            room, on_a_node = room // within, on_a_node * (within if axis in axes else 1)
        return math.prod(degrees[axis] for axis in axes), on_a_node
