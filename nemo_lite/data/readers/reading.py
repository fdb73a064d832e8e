"""What the readers of all formats share."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from nemo_lite.data.values import listed
from nemo_lite.support.errors import NemoLiteError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
MAX_ROW_CHARACTERS, MAX_DOCUMENT_CHARACTERS = 16_000_000, 256_000_000
_USUAL_SPLITS = {"train": ["train"], "val": ["validation", "val", "valid", "dev"], "test": ["test"]}

# Each row comes with its place, such as "a.csv, line 3". A row that cannot be read is the text of the cause.
type Records = Iterator[tuple[str, dict[str, Any] | str]]


@dataclass
class Reading:
    """One pass over a source: what a reader needs, and what it learns besides the rows."""

    encoding: str
    is_known: Callable[[str], bool]  # Whether a column's name is one that we read.
    sample_by: str
    max_characters: int  # The most that one row may have.
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None  # It is set for CSV files and workbooks, whose cells have no types.
    is_json: bool = False

    @property
    def too_long(self) -> str:
        is_split = self.max_characters > MAX_ROW_CHARACTERS
        remedy = "" if is_split else " (data.overlong=split takes longer texts)"
        return f"the row is longer than the limit of {self.max_characters:,} characters{remedy}"

    def check_length(self, characters: int, place: str) -> None:
        if characters > self.max_characters:
            raise NemoLiteError(f"{place}: {self.too_long}.")

    def lines(self, path: Path, name: str) -> Iterator[str]:
        """The file's lines. One that is longer than a row may be comes in several pieces."""
        with pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower())) as stream:
            try:
                file = io.TextIOWrapper(stream, encoding=self.encoding)
                for line in iter(lambda: file.readline(self.max_characters + 1), ""):
                    # Files that were joined with `cat` have byte-order marks between their rows.
                    yield line.lstrip("\ufeff")
            except (LookupError, UnicodeError) as error:
                raise NemoLiteError(
                    f"{name} cannot be read as {self.encoding} text ({getattr(error, 'reason', error)}). "
                    "If it is text, set data.encoding to its encoding, such as cp1252 or utf-16."
                ) from None


def choose_split(key: str, name: str, wanted: str | None, available: Iterable[str]) -> str:
    splits = [str(split) for split in available]
    candidates = [wanted] if wanted else _USUAL_SPLITS[key.removeprefix("data.")]
    if found := [split for split in candidates if split in splits]:
        return found[0]
    raise NemoLiteError(
        f"{key}: {name} has no split {candidates[0]!r}. It has {listed(splits)}; name one as {name}:SPLIT."
    )
