"""What the readers of all formats share."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from nemo_lite.data.rows.columns import Columns
from nemo_lite.support.errors import NemoLiteError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

type Records = Iterator[tuple[str, dict[str, Any]]]  # each row's place and content


@dataclass
class Reading:
    """One pass over a source: what a reader needs, and what it learns besides the rows."""

    encoding: str
    columns: Columns
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None  # set where the values are cells, which have no types
    is_json: bool = False

    @contextmanager
    def open_text(self, path: Path, name: str) -> Iterator[TextIO]:
        with pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower())) as stream:
            try:
                file = io.TextIOWrapper(stream, encoding=self.encoding)
            except LookupError:
                raise NemoLiteError(f"data.encoding: {self.encoding!r} is not a text encoding.") from None
            try:
                yield file
            except UnicodeError as error:
                raise self.undecodable(name, getattr(error, "reason", str(error))) from None

    def undecodable(self, name: str, reason: str) -> NemoLiteError:
        return NemoLiteError(
            f"{name} is not {self.encoding} text ({reason}). "
            "Set data.encoding to the file's encoding, such as cp1252 or utf-16."
        )
