"""The cache: each source is read once into an Arrow file that holds every row as JSON.

A row as one string keeps its own keys and types, which typed Arrow columns would merge across rows.
"""

import json
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.code_stamp import code_stamp
from nemo_lite.data.readers.reading import MAX_DOCUMENT_CHARACTERS, MAX_ROW_CHARACTERS, Reading, Records
from nemo_lite.data.readers.sources import Part
from nemo_lite.data.rows import cells, dialects
from nemo_lite.data.rows.columns import CONTENT_FIELDS, TURN_FIELDS, Columns
from nemo_lite.data.values import FAULTS, RowFault, cause_of, encode
from nemo_lite.support.cache import cached
from nemo_lite.support.errors import NemoLiteError

BATCH_BYTES = 1 << 20
MAX_LISTED_COLUMNS, MAX_LABEL_NAMES = 1000, 10_000
_TEXT_FIELDS = {"text", "query", "response", *TURN_FIELDS}
_CONTENT = {*CONTENT_FIELDS, "query", "input_ids", "preferred_output", "chosen_messages"}
_FILE = "rows.arrow"
_SCHEMA = pa.schema({"place": pa.string(), "record": pa.binary()})


@dataclass
class Survey:
    """Facts about all rows of a file, which decide its columns' types and give the warnings about it."""

    name: str
    batch_sizes: list[int] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)  # The keys serve as an ordered set.
    has_content: bool = False  # Whether any row has a field that a task could train on.
    filled: dict[str, bool] = field(default_factory=dict)  # For each text field, whether any row fills it.
    # These two hold the place where each name was first seen.
    unused_parts: dict[str, str] = field(default_factory=dict)
    label_names: dict[str, str] = field(default_factory=dict)
    cell_kinds: dict[str, cells.CellKinds] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_cells: bool = False  # Whether the file is a table of untyped cells, as a CSV file is.
    is_json: bool = False
    first_fault: str | None = None
    has_whole_row: bool = False

    def __len__(self) -> int:
        return sum(self.batch_sizes)

    def add(self, place: str, record: dict[str, Any], columns: Columns, delimiter: str | None) -> None:
        if not record.keys() <= self.columns.keys():
            has_room = len(self.columns) < MAX_LISTED_COLUMNS
            self.columns |= {column: None for column in record if has_room or columns.knows(column)}
        values = columns.pick(record)
        self.has_whole_row = True
        self.has_content |= not values.keys().isdisjoint(_CONTENT)
        for part in dialects.unused_parts(values, columns.renames):
            self.unused_parts.setdefault(part, place)
        label = None if "input_ids" in values else values.get("label")
        if isinstance(label, str) and len(self.label_names) < MAX_LABEL_NAMES:
            self.label_names.setdefault((label.strip() if delimiter else label)[:200], place)
        for ours, value in values.items():
            if ours in _TEXT_FIELDS and not self.filled.get(ours):
                self.filled[ours] = value != ""
            if kind := cells.kind_of(ours, value, delimiter):
                self.cell_kinds.setdefault(ours, cells.CellKinds()).add(kind, value, place)


_SURVEY = TypeAdapter(Survey)


def read_batch(path: Path, index: int, start: int, stop: int) -> Records:
    """The places and records of some rows of one batch."""
    # The file is mapped anew for each batch, so that pages which were read do not add up in the process.
    with pa.memory_map(str(path)) as file:
        batch = pa.ipc.open_file(file).get_batch(index)[start:stop]
        return zip(batch["place"].to_pylist(), map(json.loads, batch["record"].to_pylist()), strict=True)


def cache_records(part: Part, data: DataSettings, limit: int | None, cache_dir: Path) -> tuple[Path, Survey]:
    """Read the part's first `limit` rows, unless the cache has them."""
    columns = Columns(data.columns)
    max_characters = MAX_DOCUMENT_CHARACTERS if data.overlong == "split" else MAX_ROW_CHARACTERS
    reading = Reading(data.encoding, columns.knows, data.sample_by, max_characters)

    def build(folder: Path) -> dict[str, Any]:
        try:
            return asdict(_write(part.name, _records(part, reading, limit), reading, columns, folder / _FILE))
        finally:
            part.check_unchanged()  # If the file changed, that is also the cause of any error above.

    settings = [data.encoding, data.columns, data.sample_by, max_characters, limit]
    entry = cached(cache_dir / "rows", [code_stamp(), part.name, part.stamp, settings], build)
    return entry.folder / _FILE, _SURVEY.validate_python(entry.summary)


def _records(part: Part, reading: Reading, limit: int | None) -> Records:
    try:
        yield from islice(part.records(reading), limit)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise NemoLiteError(
            f"{part.key}: {part.name} is damaged, cut short or not what its name says ({error})."
        ) from None


def _write(name: str, found: Records, reading: Reading, columns: Columns, path: Path) -> Survey:
    survey, size = Survey(name), 0
    batch: list[tuple[str, bytes]] = []
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:

        def flush() -> None:
            writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
            survey.batch_sizes.append(len(batch))

        for place, record in found:
            batch.append((place, _stored(place, record, survey, reading, columns)))
            if (size := size + len(batch[-1][1])) >= BATCH_BYTES:
                flush()
                batch, size = [], 0
        if batch:
            flush()
    survey.notes, survey.has_cells, survey.is_json = reading.notes, bool(reading.delimiter), reading.is_json
    return survey


def _stored(
    place: str, record: dict[str, Any] | str, survey: Survey, reading: Reading, columns: Columns
) -> bytes:
    stored = None
    try:
        if isinstance(record, str):
            raise RowFault(record)
        stored = encode(record, partial(reading.check_length, place=place))
        survey.add(place, record, columns, reading.delimiter)
        return stored
    except FAULTS as fault:
        survey.first_fault = survey.first_fault or f"{place}: {cause_of(fault)}."
        return stored or json.dumps(cause_of(fault)).encode()
