"""Hold out a share of the examples for validation, with equal prompts on one side."""

import numpy as np
from numpy.typing import NDArray

from nemo_lite.support.errors import NemoLiteError


def hold_out(prompt_hashes: NDArray[np.uint64], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Whether each example goes to validation. Neither side is empty."""
    _, group_of, sizes = np.unique(prompt_hashes, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise NemoLiteError(
            "data.val_fraction keeps equal prompts on one side, but all usable rows of data.train "
            f"({len(prompt_hashes):,}) have the same prompt. Name a file with data.val."
        )
    room = min(max(round(fraction * len(prompt_hashes)), 1), len(prompt_hashes) - 1)
    held = np.zeros(len(sizes), np.bool_)
    # NumPy promises that RandomState's shuffle never changes, and makes no such promise for Generator's.
    for group in np.random.RandomState(np.random.PCG64(seed)).permutation(len(sizes)):
        if sizes[group] <= room:
            held[group] = True
            room -= int(sizes[group])
        if not room:
            break
    if not held.any():
        held[sizes.argmin()] = True
    return held[group_of]
