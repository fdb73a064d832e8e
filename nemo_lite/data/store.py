"""Examples on disk: flat arrays that every rank maps into memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from nemo_lite.data.example import Example, TokenSequence

# Raise this when a correction gives the same rows other tokens or targets. Older checkpoints then resume.
TOKENIZATION_VERSION = 4

# The examples of a split are records that point into a shared file of tokens, so that choosing and
# ordering examples moves no token.
TOKENS, TARGETS, WEIGHTS, RECORDS = "tokens.bin", "targets.bin", "weights.bin", "records.bin"


class Origin(NamedTuple):
    """What the validation split and the order of a split need to know about an example."""

    source_row: int
    prompt_hash: int
    goes_last: bool


def record_type(sequences: int, label_width: int) -> np.dtype:
    return np.dtype(
        [
            ("start", np.int64),
            ("source", np.int32),
            ("digest", np.uint64),
            ("lengths", np.int64, (sequences,)),
            ("target_counts", np.int64, (sequences,)),
            ("prompt_length", np.int64),
            ("label", np.float32, (label_width,)),
            ("continues_row", np.bool_),
            ("has_weights", np.bool_),
            ("source_row", np.int64),
            ("prompt_hash", np.uint64),
            ("goes_last", np.bool_),
        ],
        align=True,
    )


@dataclass(frozen=True)
class ExampleArrays:
    """Some examples as arrays. Each `start` counts from the first of these tokens."""

    tokens: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    records: NDArray[np.void]
    weights: NDArray[np.float32] | None  # It is None unless one of the examples has weights.

    @classmethod
    def of(cls, examples: Sequence[tuple[Example, Origin]], record: np.dtype) -> "ExampleArrays":
        records, start = [], 0
        for example, origin in examples:
            lengths = [len(sequence) for sequence in example.sequences]
            counts = [np.count_nonzero(sequence.is_target) for sequence in example.sequences]
            digest = xxhash.xxh3_64(repr((lengths, example.prompt_length)).encode() + example.label.tobytes())
            for sequence in example.sequences:
                digest.update(sequence.tokens.tobytes() + sequence.is_target.tobytes())
            if (weights := example.sequences[0].weights) is not None:  # A pair never has any.
                digest.update(weights.tobytes())
            content = digest.intdigest(), lengths, counts, example.prompt_length, example.label
            # The source stays 0 until `StoreWriter.write_split`.
            records.append((start, 0, *content, example.continues_row, weights is not None, *origin))
            start += sum(lengths)
        sequences = [sequence for example, _ in examples for sequence in example.sequences]
        has_weights = any(sequence.weights is not None for sequence in sequences)
        return cls(
            np.concatenate([np.empty(0, np.int32), *(sequence.tokens for sequence in sequences)]),
            np.concatenate([np.empty(0, np.bool_), *(sequence.is_target for sequence in sequences)]),
            np.array(records, record),
            np.concatenate([each.token_weights for each in sequences]) if has_weights else None,
        )


class StoreWriter:
    """Appends examples to a folder. Each split is then written as a selection of their records."""

    def __init__(self, folder: Path, record: np.dtype) -> None:
        folder.mkdir()
        self.folder, self.record, self.token_count = folder, record, 0

    def append(self, arrays: ExampleArrays) -> None:
        records = arrays.records.copy()
        records["start"] += self.token_count
        if arrays.weights is not None:
            with open(self.folder / WEIGHTS, "ab") as file:
                file.truncate(self.token_count * arrays.weights.itemsize)  # Unweighted chunks leave a hole.
                file.write(arrays.weights.tobytes())
        self.token_count += len(arrays.tokens)
        for name, array in (TOKENS, arrays.tokens), (TARGETS, arrays.is_target), (RECORDS, records):
            with open(self.folder / name, "ab") as file:
                file.write(array.tobytes())

    def finish(self) -> NDArray[np.void]:
        """The records of all examples, in the order of `append`."""
        records = np.fromfile(self.folder / RECORDS, self.record)
        (self.folder / RECORDS).unlink()
        return records

    def write_split(self, name: str, records: NDArray[np.void], source_starts: list[int]) -> None:
        records["source"] = np.searchsorted(source_starts, records["source_row"], "right") - 1
        np.save(self.folder / f"{name}.npy", records)


class Examples:
    """One split. Its arrays are read-only, and a pickle holds only the path."""

    def __init__(self, path: Path, source_names: Sequence[str] = ()) -> None:
        self.path, self.source_names = path, tuple(source_names)
        records = np.asarray(np.load(path, mmap_mode="r"))
        self._tokens = np.asarray(np.memmap(path.with_name(TOKENS), np.int32, "r"))
        self._is_target = np.asarray(np.memmap(path.with_name(TARGETS), np.bool_, "r"))
        self._starts, self._digests = records["start"], records["digest"]
        self.lengths: NDArray[np.int64] = records["lengths"]  # [examples, sequences]
        self.target_counts: NDArray[np.int64] = records["target_counts"]  # [examples, sequences]
        self.prompt_lengths: NDArray[np.int64] = records["prompt_length"]  # [examples]
        self.labels: NDArray[np.float32] = records["label"]  # [examples, width]
        self.source_rows: NDArray[np.int64] = records["source_row"]  # [examples]
        self.sources: NDArray[np.int32] = records["source"]  # [examples], indices into `source_names`
        self._continues_row, self._has_weights = records["continues_row"], records["has_weights"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (self.path, self.source_names)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Example:
        sequences, start = [], int(self._starts[index])
        for length in self.lengths[index].tolist():
            span = slice(start, start + length)
            weights = self._weights[span].copy() if self._has_weights[index] else None
            sequences.append(TokenSequence(self._tokens[span].copy(), self._is_target[span].copy(), weights))
            start += length
        prompt_length, label = int(self.prompt_lengths[index]), self.labels[index].copy()
        return Example(tuple(sequences), prompt_length, label, source_row=int(self.source_rows[index]))

    @cached_property
    def _weights(self) -> NDArray[np.float32]:
        return np.asarray(np.memmap(self.path.with_name(WEIGHTS), np.float32, "r"))

    @cached_property
    def row_starts(self) -> NDArray[np.int64]:
        """Each row's first example. A conversation has several if its template rewrites earlier turns."""
        return np.flatnonzero(~self._continues_row)

    def of_rows(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """All examples of these rows, which are given as indices into `row_starts`."""
        starts = self.row_starts
        if len(starts) == len(self):
            return rows
        stops = np.where(rows + 1 < len(starts), starts.take(rows + 1, mode="clip"), len(self))
        return np.concatenate(list(map(np.arange, starts[rows], stops)))

    @cached_property
    def by_source(self) -> dict[str, NDArray[np.int64]]:
        """The examples of each source, by a short name for it. It is empty if there is only one source."""
        if len(self.source_names) < 2:
            return {}
        short_names = [_short_name(name) for name in self.source_names]
        names = short_names if len(set(short_names)) == len(short_names) else self.source_names
        return {name: np.flatnonzero(self.sources == index) for index, name in enumerate(names)}

    def target_tokens(self) -> NDArray[np.int32]:
        """Each id that is a target somewhere in the file of tokens. That file includes held-out rows."""
        parts = (slice(start, start + 2**24) for start in range(0, len(self._tokens), 2**24))
        found = [np.flatnonzero(np.bincount(self._tokens[part][self._is_target[part]])) for part in parts]
        return np.unique(np.concatenate(found)).astype(np.int32)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens, targets and labels in their order. No path goes into it."""
        return xxhash.xxh3_128_hexdigest(self._digests.tobytes())


def _short_name(source: str) -> str:
    """A file's name without its suffixes. A glob such as more/*.parquet is named after its folder."""
    stems = (re.sub(r"(\.[a-z][a-z0-9]*)+$", "", part).strip("*") for part in reversed(Path(source).parts))
    return next(filter(None, stems), source)
