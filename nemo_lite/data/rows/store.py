"""The cache: each source is read once into an Arrow file that holds every row as JSON.

A row as one string keeps its own keys and types, which typed Arrow columns would merge across rows.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from filelock import FileLock

from nemo_lite.data.rows import cells, dialects
from nemo_lite.data.rows.columns import TURN_FIELDS
from nemo_lite.data.rows.reading import Reading
from nemo_lite.data.rows.sources import Source
from nemo_lite.data.rows.values import BadValue, encode
from nemo_lite.support.errors import NemoLiteError

FORMAT_VERSION = 3  # raise it when the same file gives other rows
BATCH_BYTES = 1 << 20
MAX_LISTED_COLUMNS, MAX_LABEL_NAMES = 1000, 10_000
_TEXT_FIELDS = {"text", "query", "response", *TURN_FIELDS}
_SCHEMA = pa.schema({"place": pa.string(), "record": pa.binary()})


@dataclass
class Survey:
    """What one pass over a source found."""

    batch_starts: list[int] = field(default_factory=lambda: [0])  # and, last, the number of rows
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    has_content: bool = False
    unused_parts: dict[str, str] = field(default_factory=dict)  # each with its first place
    filled: dict[str, bool] = field(default_factory=dict)  # whether a text field is ever not empty
    label_names: dict[str, str] = field(default_factory=dict)  # each with its first place
    censuses: dict[str, cells.Census] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_cells: bool = False
    is_json: bool = False

    def add(self, place: str, record: dict[str, Any], reading: Reading) -> None:
        if not record.keys() <= self.columns.keys():
            has_room = len(self.columns) < MAX_LISTED_COLUMNS
            self.columns |= {column: None for column in record if has_room or reading.columns.knows(column)}
        values = reading.columns.pick(record)
        self.has_content |= not values.keys().isdisjoint(("messages", "prompt", "chosen", "text", "query"))
        for part in dialects.unused_parts(values, reading.columns.renames):
            self.unused_parts.setdefault(part, place)
        if isinstance(label := values.get("label"), str) and len(self.label_names) < MAX_LABEL_NAMES:
            self.label_names.setdefault((label.strip() if reading.delimiter else label)[:200], place)
        for ours, value in values.items():
            if ours in _TEXT_FIELDS and not self.filled.get(ours):
                self.filled[ours] = value != ""
            if kind := cells.kind_of(ours, value, reading.delimiter):
                if ours not in self.censuses:
                    self.censuses[ours] = cells.Census()
                self.censuses[ours].add(kind, value, place)


@dataclass(frozen=True)
class Stored:
    path: Path
    survey: Survey

    def __len__(self) -> int:
        return self.survey.batch_starts[-1]

    def records(self, start: int, stop: int) -> Iterator[tuple[str, dict[str, Any]]]:
        starts = self.survey.batch_starts
        while start < stop:
            index = bisect_right(starts, start) - 1
            # Mapped anew for each batch, so that pages which were read do not add up in the process.
            with pa.memory_map(str(self.path)) as file:
                batch = pa.ipc.open_file(file).get_batch(index).slice(start - starts[index], stop - start)
                places, records = batch["place"].to_pylist(), batch["record"].to_pylist()
            yield from zip(places, map(json.loads, records), strict=True)
            start += len(places)


def store(source: Source, reading: Reading, cache_dir: Path) -> Stored:
    identity = [FORMAT_VERSION, source.name, source.stamp(), reading.encoding, reading.columns.entries]
    path = cache_dir / "rows" / f"{xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())}.arrow"
    survey_path = path.with_suffix(".json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if survey := _load_survey(survey_path, path):
                return Stored(path, survey)
            partial = path.with_suffix(".partial")
            try:
                survey = _write(source, reading, partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            survey_path.write_text(json.dumps({"bytes": path.stat().st_size, **asdict(survey)}))
    except OSError as error:
        raise NemoLiteError(f"cache_dir: cannot write to {path.parent} ({error}).") from None
    return Stored(path, survey)


def _load_survey(survey_path: Path, rows_path: Path) -> Survey | None:
    """The survey of a whole cache entry. One that is missing or cut short is made again."""
    try:
        saved = json.loads(survey_path.read_bytes())
        if saved.pop("bytes") != rows_path.stat().st_size:
            return None
    except (FileNotFoundError, ValueError):
        return None
    censuses = {ours: cells.Census(**census) for ours, census in saved.pop("censuses").items()}
    return Survey(**saved, censuses=censuses)


def _write(source: Source, reading: Reading, path: Path) -> Survey:
    survey = Survey()
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        for places, records in _batches(source, reading, survey):
            writer.write_batch(pa.record_batch([places, records], schema=_SCHEMA))
            survey.batch_starts.append(survey.batch_starts[-1] + len(places))
    survey.notes, survey.has_cells, survey.is_json = reading.notes, bool(reading.delimiter), reading.is_json
    return survey


def _batches(source: Source, reading: Reading, survey: Survey) -> Iterator[tuple[list[str], list[bytes]]]:
    places: list[str] = []
    records: list[bytes] = []
    size = 0
    try:
        for place, record in source.records(reading):
            try:
                records.append(encode(record))
                survey.add(place, record, reading)
            except BadValue as error:
                raise NemoLiteError(f"{place}: {error}.") from None
            places.append(place)
            size += len(records[-1])
            if size >= BATCH_BYTES:
                yield places, records
                places, records, size = [], [], 0
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise NemoLiteError(
            f"{source.key}: {source.name} is damaged, cut short or not what its name says ({error})."
        ) from None
    if places:
        yield places, records
