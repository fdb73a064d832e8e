"""Rows that repeat others: within a split, or from training in a split that should be held out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_lite.data.rows.table import Rows
from nemo_lite.data.tokens.report import PLACES_SHOWN


@dataclass(frozen=True)
class RowHashes:
    """Rows are equal if their tokens, targets and labels are, however their files spell them."""

    numbers: NDArray[np.int64]
    contents: NDArray[np.uint64]
    prompts: NDArray[np.uint64]

    @classmethod
    def of(cls, records: NDArray[np.void]) -> "RowHashes":
        """The records are in their rows' order. A row may have several."""
        starts = np.flatnonzero(np.diff(records["source_row"], prepend=-1))
        contents = np.add.reduceat(records["digest"], starts)
        return cls(records["source_row"][starts], contents, records["prompt_hash"][starts])

    def duplicates(self, key: str, rows: Rows) -> list[str]:
        is_repeat = np.ones(len(self.numbers), np.bool_)
        is_repeat[np.unique(self.contents, return_index=True)[1]] = False
        return self._counted(key, rows, is_repeat, "are duplicates of an earlier row, and are kept")

    def overlap(self, key: str, rows: Rows, trained: "RowHashes") -> list[str]:
        is_trained = np.isin(self.contents, trained.contents)
        shares_prompt = np.isin(self.prompts, trained.prompts) & ~is_trained
        return [
            *self._counted(key, rows, is_trained, "are also in data.train, which flatters their metrics"),
            *self._counted(key, rows, shares_prompt, "have a prompt of data.train, with another answer"),
        ]

    def _counted(self, key: str, rows: Rows, chosen: NDArray[np.bool_], what: str) -> list[str]:
        numbers = self.numbers[chosen]
        places = "; ".join(rows[number].place for number in numbers[:PLACES_SHOWN].tolist())
        return [f"{key}: {len(numbers):,} of {len(rows):,} rows {what}. First: {places}."] if places else []
