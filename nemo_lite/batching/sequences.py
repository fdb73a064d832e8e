"""A micro-batch as whole sequences, one after another, which is how a recurrence must see it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nemo_lite.batching.micro_batch import AttentionSpans, cp_order, send

CHUNK = 64  # The delta rule takes this many tokens at once.


@dataclass(frozen=True)
class WholeSequences:
    sizes: list[int]
    bounds: Tensor
    positions: Tensor  # Each token's position within its sequence.
    chunks: Tensor  # [chunks, 2]: each chunk's sequence, and its number there.
    # `sources` indexes the CP ranks' tokens, joined in rank order, to give whole sequences, and `places`
    # leads back. Both are None where the tokens already lie as whole sequences.
    sources: Tensor | None
    places: Tensor | None

    @classmethod
    def of(cls, spans: AttentionSpans, cp: int, device: torch.device) -> "WholeSequences":
        if cp == 1:
            sizes, sources, places = [keys for _, keys in spans.lengths], spans.key_index, spans.key_places
        else:
            sizes = [2 * cp * queries for queries, _ in spans.lengths[::2]]  # A slot has two spans on a rank.
            order = cp_order(sizes, cp)
            sources, places = _on_device(order.argsort(), device), _on_device(order, device)
        return replace(cls.of_sizes(sizes, device), sources=sources, places=places)

    @classmethod
    def of_sizes(cls, sizes: list[int], device: torch.device) -> "WholeSequences":
        positions = np.concatenate([np.arange(size) for size in sizes])
        starts = np.flatnonzero(positions % CHUNK == 0)
        chunks = np.stack([(positions[starts] == 0).cumsum() - 1, positions[starts] // CHUNK], 1)
        bounds = np.cumsum([0, *sizes])
        bounds_there, positions_there = _on_device(bounds, device), _on_device(positions, device)
        return cls(sizes, bounds_there, positions_there, _on_device(chunks, device), None, None)


def _on_device(values: np.ndarray, device: torch.device) -> Tensor:
    return send(torch.from_numpy(values.astype(np.int64, order="C")), device)
