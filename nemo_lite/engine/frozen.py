"""The values that training leaves alone. They may share a parameter with others that it updates."""

import math
from collections.abc import Container
from itertools import batched
from typing import Any

from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.pieces import Piece, checksums, cut, trained_parts

Span = tuple[int, int]  # The start and the stop of some of a flattened parameter's values.


def frozen_spans(pieces: list[Piece], size: int, model: TrainedModel) -> list[Span]:
    """These may be a frozen k_proj between q_proj and v_proj, or an embedding's rows of old tokens."""
    return _spans_outside(model.updated, pieces, size, model)


class UnsavedValues:
    """Watches this rank's frozen values that no checkpoint holds, as a callback's edit of them is lost."""

    def __init__(self, pieces: dict[Any, list[Piece]], model: TrainedModel) -> None:
        self._watched = [
            (parameter, slice(*span), within[0].name)
            for parameter, its_pieces in pieces.items()
            for span in _spans_outside(model.trained, its_pieces, parameter.numel(), model)
            if (within := cut(its_pieces, *span))  # A span of padding belongs to no tensor.
        ]
        self._last_checksums = self._checksums()

    def newly_edited(self) -> list[str]:
        """For each span that has changed since the last call, the name of the first tensor in it."""
        before, self._last_checksums = self._last_checksums, self._checksums()
        pairs = zip(self._watched, before, self._last_checksums, strict=True)
        return [name for (_, _, name), old, new in pairs if old != new]

    def _checksums(self) -> list[int]:
        return checksums(parameter.data.view(-1)[span] for parameter, span, _ in self._watched)


def _spans_outside(keys: Container[str], pieces: list[Piece], size: int, model: TrainedModel) -> list[Span]:
    """`keys` are some or all of those of `model.trained`."""
    if all(piece.name in keys for piece in pieces):
        return []
    edges = [0]
    for part in trained_parts(pieces, model):
        if part.name in keys:
            edges += [part.start, part.start + math.prod(part.sizes)]
    return [(start, stop) for start, stop in batched([*edges, size], 2) if start < stop]
