"""What the layers remember of earlier tokens while they generate, and what one pass tells them about it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_lite.backends.base import PagedKeys
from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.families.layers import Attention


@dataclass(frozen=True)
class Recurrence:
    """A pass as Gated DeltaNet sees it: pieces of sequences, each of which goes on from its seat's state."""

    seats: Tensor
    sequences: WholeSequences | None  # None if each piece is one token.
    # For the convolution, each piece is put behind its seat's last inputs. `sources` makes that line from
    # all those inputs and then all tokens. `places` finds the tokens in it, and `tails` the new last inputs.
    sources: Tensor
    places: Tensor
    tails: Tensor

    @staticmethod
    def indices(sizes: list[int], tail: int, device: torch.device) -> list[Tensor]:
        """`sources`, `places` and `tails`, for pieces of these sizes."""
        pieces, ends = np.arange(len(sizes)), np.cumsum(sizes)
        places = np.arange(ends[-1]) + tail * np.repeat(pieces + 1, sizes)
        tails = (ends + tail * pieces)[:, None] + np.arange(tail)
        sources = np.concatenate([(tails - np.array(sizes)[:, None]).flatten(), places]).argsort()
        return [torch.from_numpy(each).to(device) for each in (sources, places, tails)]


@dataclass(frozen=True)
class CachedPass:
    # Under each attention module, its keys and values [2, heads, slots, d]. Under each Gated DeltaNet, the
    # seats' last inputs [seats, tail, channels] and their states [seats, heads, key size, value size].
    memory: dict[Any, list[Tensor]]
    paged: dict[Attention, PagedKeys]
    recurrence: Recurrence | None
    chosen: (
        dict[int, Tensor] | None
    )  # If this is set, each router notes its choices, under its layer's index.
