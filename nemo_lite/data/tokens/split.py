"""Hold out a share of the examples for validation, with equal prompts on one side."""

from collections.abc import Iterator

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
    for group in _permutation(len(sizes), seed):
        if sizes[group] <= room:
            held[group] = True
            room -= int(sizes[group])
        if not room:
            break
    if not held.any():
        held[sizes.argmin()] = True
    return held[group_of]


def _permutation(count: int, seed: int) -> list[int]:
    """A Fisher-Yates shuffle. NumPy promises to keep PCG64's bits, but not its own shuffle of them."""
    order, words = list(range(count)), _random_words(seed)
    for last in range(count - 1, 0, -1):
        mask = (1 << last.bit_length()) - 1
        while (other := next(words) & mask) > last:
            pass
        order[last], order[other] = order[other], order[last]
    return order


def _random_words(seed: int) -> Iterator[int]:
    """Words of 32 bits: the low half of each 64-bit output, and then the high half."""
    generator = np.random.PCG64(seed)
    while True:
        yield from generator.random_raw(1024).astype("<u8").view("<u4").tolist()
