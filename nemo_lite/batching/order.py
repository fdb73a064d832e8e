"""Which rows each step holds. It follows from the step's number, so a resumed run needs no other state."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from nemo_lite.batching.mixture import Mixture
from nemo_lite.batching.packing import Packing
from nemo_lite.config.schema import Settings, TrainerSettings
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.store import Examples
from nemo_lite.support.errors import NemoLiteError

_DEFAULT_EPOCHS = 3
_STEPS_TO_INSPECT = 64


@dataclass(frozen=True)
class RowOrder:
    rows: int
    batch_size: int
    seed: int | None = None  # Without a seed, the rows keep the order of their files.
    # KTO joins each row to its neighbour, and those sequences are scored by the reference only once.
    fixed_batches: bool = False
    mixture: Mixture | None = None  # It draws the rows, whatever `fixed_batches` says.
    # A row may be several examples, which a step takes together. Without this, each example is a row.
    examples: Examples | None = field(default=None, compare=False)

    @classmethod
    def for_training(cls, examples: Examples, settings: Settings) -> "RowOrder":
        data = settings.data
        seed = settings.seed if data.shuffle else None
        mixture = Mixture(examples, data.weights, data.global_batch_size, seed) if data.weights else None
        fixed_batches = settings.task.spec.rows == "judged"
        return cls(len(examples.row_starts), data.global_batch_size, seed, fixed_batches, mixture, examples)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def total_steps(self, trainer: TrainerSettings) -> int:
        max_steps = None if trainer.max_steps == -1 else trainer.max_steps
        epochs = trainer.max_epochs or (None if max_steps else _DEFAULT_EPOCHS)
        total = min(limit for limit in (max_steps, epochs and epochs * self.steps_per_epoch) if limit)
        if max(trainer.min_steps or 0, (trainer.min_epochs or 0) * self.steps_per_epoch) > total:
            raise NemoLiteError(
                f"trainer.min_steps or trainer.min_epochs asks for more than this run's {total:,} steps. "
                "They only hold back an early stop: trainer.max_steps and trainer.max_epochs set the length."
            )
        return total

    def batch(self, step: int) -> np.ndarray:
        """The examples of a step, counted from 0."""
        rows = self._rows_of(step)
        return rows if self.examples is None else self.examples.of_rows(rows)

    def _rows_of(self, step: int) -> np.ndarray:
        if self.mixture:
            return self.mixture.batch(step)
        epoch, index = divmod(step, self.steps_per_epoch)
        if self.fixed_batches and epoch > 0:
            epoch, index = 0, int(_permutation(self.steps_per_epoch, self.seed, epoch)[index])
        return _permutation(self.rows, self.seed, epoch)[index * self.batch_size :][: self.batch_size]

    def batches(self, steps: int) -> Iterator[np.ndarray]:
        return map(self.batch, range(steps))

    def covering_batches(self, steps: int) -> list[np.ndarray]:
        """Few batches that hold every row of these steps. With `fixed_batches`, each keeps its neighbours."""
        if not self.mixture:
            return list(self.batches(min(steps, self.steps_per_epoch)))
        # An epoch of a mixture need not reach every row, and its batches do not come again.
        if self.fixed_batches:
            return list(self.batches(steps))
        rows = np.unique(np.concatenate(list(self.batches(steps))))
        return np.split(rows, range(self.batch_size, len(rows), self.batch_size))


@lru_cache(maxsize=4)
def _permutation(size: int, seed: int | None, epoch: int) -> np.ndarray:
    # Unlike Generator's, RandomState's stream never changes between NumPy releases; checkpoints rely on it.
    return np.arange(size) if seed is None else np.random.RandomState([seed, epoch]).permutation(size)


def largest_micro_batch(examples: Examples, order: RowOrder, steps: int, packing: Packing) -> np.ndarray:
    """The rows of the largest micro-batch. It is sought in the steps with the most tokens or longest rows."""
    tokens = packing.row_tokens(examples.lengths, examples.prompt_lengths)
    sizes = np.array([(tokens[rows].sum(), tokens[rows].max()) for rows in order.batches(steps)])
    suspects = np.unique(np.argsort(-sizes, axis=0, kind="stable")[:_STEPS_TO_INSPECT])
    batches = [order.batch(int(step)) for step in suspects]
    micro_batches = [rows[part] for rows in batches for rank in packing.deal(tokens[rows]) for part in rank]
    return max(micro_batches, key=lambda rows: (packing.micro_batch_tokens(tokens[rows]), len(rows)))


def fullest_micro_batch(length: int, rows: int, packing: Packing) -> list[Example]:
    """Stand-ins for the most that one micro-batch can hold of so many rows of up to `length` tokens."""
    whole, rest = (packing.row_budget, 0) if packing.row_budget else divmod(packing.token_budget, length)
    lengths = [length] * max(whole, 1) + [rest] * bool(whole and rest > 1 and packing.packed)
    sequences = (TokenSequence(np.zeros(size, np.int32), np.arange(size) > 0) for size in lengths[:rows])
    return [Example((sequence,), 1, np.empty(0, np.float32)) for sequence in sequences]
