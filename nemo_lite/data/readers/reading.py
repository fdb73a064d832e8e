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
# The first bytes of binary formats, with the suffix that each needs.
_SIGNATURES = {
    b"\x1f\x8b": ("a gzip file", "{}.gz"),
    b"BZh": ("a bzip2 file", "{}.bz2"),
    b"\x28\xb5\x2f\xfd": ("a Zstandard file", "{}.zst"),
    b"\xfd7zXZ\x00": ("an xz file", "{}, once it is unpacked"),
    b"PAR1": ("a Parquet file", ".parquet"),
    b"ARROW1": ("an Arrow file", ".arrow"),
    b"PK\x03\x04": ("an Excel workbook or another zip archive", ".xlsx, or unpack it"),
    b"\xd0\xcf\x11\xe0": ("an old Excel workbook", ".xlsx, by saving it in that format"),
}
_USUAL_SPLITS = {"train": ["train"], "val": ["validation", "val", "valid", "dev"], "test": ["test"]}

type Records = Iterator[tuple[str, dict[str, Any]]]  # Each row's place and content.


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
                for number, line in enumerate(iter(lambda: file.readline(self.max_characters + 1), "")):
                    if number == 0 and "\0" in line:
                        raise UnicodeError("it holds NUL characters")
                    # Files that were joined with `cat` have byte-order marks between their rows.
                    yield line.lstrip("\ufeff")
            except LookupError:
                raise NemoLiteError(f"data.encoding: {self.encoding!r} is not a text encoding.") from None
            except UnicodeError as error:
                _refuse_binary_file(path, name)
                raise NemoLiteError(
                    f"{name} is not {self.encoding} text ({getattr(error, 'reason', error)}). "
                    "Set data.encoding to the file's encoding, such as cp1252 or utf-16."
                ) from None


def _refuse_binary_file(path: Path, name: str) -> None:
    with pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower())) as stream:
        start = stream.read(8)
    for signature, (kind, suffix) in _SIGNATURES.items():
        if start.startswith(signature):
            raise NemoLiteError(
                f"{name} is {kind}, not text. Make its name end in {suffix.format(path.suffix)}."
            )


def choose_split(key: str, name: str, wanted: str | None, available: Iterable[str]) -> str:
    splits = [str(split) for split in available]
    candidates = [wanted] if wanted else _USUAL_SPLITS[key.removeprefix("data.")]
    if found := [split for split in candidates if split in splits]:
        return found[0]
    raise NemoLiteError(
        f"{key}: {name} has no split {candidates[0]!r}. It has {listed(splits)}; name one as {name}:SPLIT."
    )
