"""The rows of all sources of one key, in order."""

import json
import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import xxhash

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.rows import cells
from nemo_lite.data.rows.columns import TURN_FIELDS, Columns
from nemo_lite.data.rows.fields import FieldReader
from nemo_lite.data.rows.label_names import spelling_notes
from nemo_lite.data.rows.reading import Reading
from nemo_lite.data.rows.sources import find_sources
from nemo_lite.data.rows.store import FORMAT_VERSION, Stored, Survey, store
from nemo_lite.data.rows.values import BadValue, listed
from nemo_lite.support.errors import NemoLiteError


@dataclass
class Row:
    place: str  # "train.jsonl, line 12"
    original: dict[str, Any]  # as the file has it
    fields: dict[str, Any]  # under our names, without nulls


class Rows:
    """Holds paths, not rows, so it is cheap to send to a worker. A row is checked when it is read."""

    def __init__(self, parts: list[tuple[Stored, FieldReader]], notes: list[str]) -> None:
        self.notes = notes
        self._parts = parts
        self._starts = [0, *accumulate(len(stored) for stored, _ in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[operator.index(index)]
        return next(self.slice(index, index + 1))

    def __iter__(self) -> Iterator[Row]:
        return self.slice(0, len(self))

    def slice(self, start: int, stop: int) -> Iterator[Row]:
        wanted = range(len(self))[start:stop]
        start, stop = wanted.start, wanted.stop
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            (stored, reader), offset = self._parts[index], self._starts[index]
            for place, record in stored.records(start - offset, min(stop - offset, len(stored))):
                try:
                    yield Row(place, record, reader.read(record))
                except BadValue as error:
                    raise NemoLiteError(f"{place}: {error}.") from None
            start = self._starts[index + 1]


def source_stamp(key: str, sources: list[str], data: DataSettings) -> str:
    """Changes when the rows may have changed, and not when a file is only moved or touched."""
    stamps = [source.stamp() for source in find_sources(key, sources)]
    identity = json.dumps([FORMAT_VERSION, stamps, data.encoding, data.columns], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(identity.encode())


def read_rows(key: str, sources: list[str], data: DataSettings, cache_dir: Path) -> Rows:
    columns = Columns(data.columns)
    found = find_sources(key, sources)
    repeats = Counter(source.name for source in found)
    notes = [f"{key} names {name} {n} times, so its rows repeat." for name, n in repeats.items() if n > 1]
    parts = []
    for source in found:
        if len(stored := store(source, Reading(data.encoding, columns), cache_dir)):
            parts.append((source.name, stored))
        else:
            notes.append(f"{source.name} has no rows.")
    names = ", ".join(list(repeats)[:3]) + ", ..." * (len(repeats) > 3)
    if not parts:
        raise NemoLiteError(f"{key}: there are no rows in {names}.")

    # One rename serves all keys and sources, of which some may have our name already.
    all_columns = list({column: None for _, stored in parts for column in stored.survey.columns})
    columns.check_renames(key, names, all_columns, may_be_ours=key != "data.train")
    for name, stored in parts:
        _check(key, name, stored.survey, notes)
    surveys = [stored.survey for _, stored in parts]
    label_type = cells.label_type([s.censuses["label"] for s in surveys if "label" in s.censuses], notes)
    notes += spelling_notes({name: place for s in surveys for name, place in s.label_names.items()})
    readers = [_field_reader(survey, columns, label_type, notes) for survey in surveys]
    return Rows([(stored, reader) for (_, stored), reader in zip(parts, readers, strict=True)], notes)


def _check(key: str, name: str, survey: Survey, notes: list[str]) -> None:
    if not survey.has_content:
        raise NemoLiteError(
            f"{key}: {name} has no messages, prompt, chosen, text, instruction or query. Its columns are "
            f"{listed(survey.columns)}. Name yours as in +data.columns.text=YOUR_COLUMN."
        )
    for ours in ("label", "margin"):
        if ours in survey.censuses:
            cells.check_decimal_marks(ours, survey.censuses[ours])
    notes += survey.notes
    notes += [
        f"{name}: {ours} is empty in every row." for ours, filled in survey.filled.items() if not filled
    ]
    notes += [
        f"{place}: its {part} is not used. It only joins a conversation that is built from a query or an "
        "instruction; +data.columns.query=YOUR_COLUMN asks for that."
        for part, place in survey.unused_parts.items()
    ]


def _field_reader(survey: Survey, columns: Columns, labels: cells.LabelType, notes: list[str]) -> FieldReader:
    conversation_fields = frozenset(
        ours
        for ours, census in survey.censuses.items()
        if ours in TURN_FIELDS and cells.holds_conversations(ours, census, survey.is_json, notes)
    )
    return FieldReader(
        Columns(columns.entries, survey.columns), labels if survey.has_cells else None, conversation_fields
    )
