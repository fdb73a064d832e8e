"""A row as tokens: what the data pipeline hands to training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenSequence:
    tokens: NDArray[np.int32]
    # Token i is predicted from position i - 1, so the first token is never a target.
    is_target: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Example:
    # One sequence, or a pair's chosen and rejected.
    sequences: tuple[TokenSequence, ...]
    # The tokens before the answer. They are the same in both sequences of a pair, and none is a target.
    prompt_length: int
    # For KTO it is [1] if the answer is desirable, or else [0]. For a reward model it is [margin], and for a
    # classifier [class], a multi-hot vector or a regression's values. Otherwise it is empty.
    label: NDArray[np.float32]
    # Whether it holds later turns of the same SFT conversation as the example before. They are one row.
    continues_row: bool = False
