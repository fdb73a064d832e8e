"""The values of a parameter that training leaves alone, though it updates others of the same parameter."""

import math
from itertools import batched

from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.pieces import Piece, trained_parts

Span = tuple[int, int]  # The start and the stop of some of a flattened parameter's values.


def frozen_spans(pieces: list[Piece], size: int, model: TrainedModel) -> list[Span]:
    """These may be a frozen k_proj between q_proj and v_proj, or an embedding's rows of old tokens."""
    if all(piece.name in model.updated for piece in pieces):
        return []
    edges = [0]
    for part in trained_parts(pieces, model):
        if part.name in model.updated:
            edges += [part.start, part.start + math.prod(part.sizes)]
    return [(start, stop) for start, stop in batched([*edges, size], 2) if start < stop]
