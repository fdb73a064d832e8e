"""What the readers of all formats share."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from nemo_lite.data.values import MAX_ROW_CHARACTERS, listed
from nemo_lite.support.errors import NemoLiteError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_USUAL_SPLITS = {"train": ["train"], "val": ["validation", "val", "valid", "dev"], "test": ["test"]}

type Records = Iterator[tuple[str, dict[str, Any]]]  # each row's place and content


@dataclass
class Reading:
    """One pass over a source: what a reader needs, and what it learns besides the rows."""

    encoding: str
    is_known: Callable[[str], bool]  # whether a column's name is one that we read
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None  # set where the values are cells, which have no types
    is_json: bool = False

    def lines(self, path: Path, name: str) -> Iterator[str]:
        """The file's lines. One that is longer than a row may be comes in several pieces."""
        with pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower())) as stream:
            try:
                file = io.TextIOWrapper(stream, encoding=self.encoding)
                for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")):
                    if number == 0 and "\0" in line:
                        raise UnicodeError("it holds NUL characters")
                    # Files that were joined with `cat` have byte-order marks between their rows.
                    yield line.lstrip("\ufeff")
            except LookupError:
                raise NemoLiteError(f"data.encoding: {self.encoding!r} is not a text encoding.") from None
            except UnicodeError as error:
                raise NemoLiteError(
                    f"{name} is not {self.encoding} text ({getattr(error, 'reason', error)}). "
                    "Set data.encoding to the file's encoding, such as cp1252 or utf-16."
                ) from None


def choose_split(key: str, name: str, wanted: str | None, available: Iterable[str]) -> str:
    splits = [str(split) for split in available]
    candidates = [wanted] if wanted else _USUAL_SPLITS[key.removeprefix("data.")]
    if found := [split for split in candidates if split in splits]:
        return found[0]
    raise NemoLiteError(
        f"{key}: {name} has no split {candidates[0]!r}. It has {listed(splits)}; name one as {name}:SPLIT."
    )
