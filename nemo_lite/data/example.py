"""A row as tokens: what the data pipeline hands to training."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenSequence:
    tokens: NDArray[np.int32]
    # Token i is predicted from position i - 1, so the first token is never a target.
    is_target: NDArray[np.bool_]
    # In SFT, each token's factor in the loss, and 0 for what is no target. It is None if all targets weigh 1.
    weights: NDArray[np.float32] | None = None
    # [targets, width]: what the task's loss reads beside each target's log-probability, such as an advantage.
    values: NDArray[np.float32] | None = None
    # [tokens, layers, chosen]: the experts that the sampler chose. -1 leaves it to the router.
    routes: NDArray[np.int16] | None = None

    @classmethod
    def weighted(cls, tokens: NDArray[np.int32], weights: NDArray[Any]) -> "TokenSequence":
        """The targets are the tokens after the first that have a weight."""
        weights = weights.astype(np.float32)
        weights[:1] = 0
        is_target = weights > 0
        return cls(tokens, is_target, None if np.array_equal(weights, is_target) else weights)

    @property
    def token_weights(self) -> NDArray[Any]:
        return self.is_target if self.weights is None else self.weights

    def part(self, start: int, stop: int) -> "TokenSequence":
        """The arrays are copied, so that those of a long row can be freed."""
        return self.weighted(self.tokens[start:stop].copy(), self.token_weights[start:stop])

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
    source_row: int = -1  # Its row among those of the split's sources, if it is a stored example.
    group: int | None = None  # Neighbours in one group have the same first `prompt_length` tokens.
