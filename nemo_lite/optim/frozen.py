"""The values of a parameter that training leaves alone, though it updates others of the same parameter."""

import math

from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.pieces import Piece

Span = tuple[int, int]  # The start and the stop of some of a flattened parameter's values.


def frozen_spans(pieces: list[Piece], model: TrainedModel) -> list[Span]:
    """These may be a frozen k_proj between q_proj and v_proj, or an embedding's rows of old tokens."""
    spans: list[Span] = []
    for piece in (piece for piece in pieces if piece.name not in model.updated):
        edges = [piece.start, piece.start + math.prod(piece.sizes)]
        if piece.name in model.with_new_rows:
            rows = (token - piece.offsets[0] for token in sorted(model.new_token_ids))
            starts = [piece.start + row * piece.sizes[1] for row in rows if 0 <= row < piece.sizes[0]]
            edges[1:1] = [edge for start in starts for edge in (start, start + piece.sizes[1])]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((start, stop))
    return [(start, stop) for start, stop in spans if start < stop]
