"""The values of a parameter that training leaves alone, though it updates others of the same parameter."""

import math

from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.pieces import Piece, trained_parts

Span = tuple[int, int]  # The start and the stop of some of a flattened parameter's values.


def frozen_spans(pieces: list[Piece], model: TrainedModel) -> list[Span]:
    """These may be a frozen k_proj between q_proj and v_proj, or an embedding's rows of old tokens."""
    spans: list[Span] = []
    for piece in (piece for piece in pieces if piece.name not in model.updated):
        updated = (part for part in trained_parts([piece], model) if part.name in model.updated)
        start, stop = _span(piece)
        edges = [start, *(edge for part in updated for edge in _span(part)), stop]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((start, stop))
    return [(start, stop) for start, stop in spans if start < stop]


def _span(piece: Piece) -> Span:
    return piece.start, piece.start + math.prod(piece.sizes)
