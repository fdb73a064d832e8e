"""Tokenize a long text a window at a time. At once, it would take hundreds of bytes for each character."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW, MARGIN = 1 << 17, 1 << 11  # Both count characters.


def encode_in_windows(backend: Any, text: str) -> Iterator[NDArray[np.int32]]:
    """Arrays of shape [tokens, 3]: each token's id, and where in the text it starts and ends.

    Tokens near a window's edge may differ from those of the whole text. So the windows overlap, and are
    joined in the middle of the overlap, where both start a token.
    """

    def window(start: int) -> NDArray[np.int32]:
        encoding = backend.encode(text[start : start + WINDOW], add_special_tokens=False)
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start
        return np.column_stack([np.array(encoding.ids, np.int32), offsets])

    start, tokens = 0, window(0)
    while start + WINDOW < len(text):
        middle = start + WINDOW - MARGIN
        starts = tokens[tokens[:, 1] <= middle, 1]
        # The next window starts with a token too, so that a long run of one character is cut the same way.
        start = int(starts[starts <= middle - MARGIN].max(initial=middle - 2 * MARGIN))
        following = window(start)
        shared = np.intersect1d(starts, following[:, 1])
        joint = shared[-1] if len(shared) else middle
        yield tokens[tokens[:, 1] < joint]
        tokens = following[following[:, 1] >= joint]
    yield tokens
