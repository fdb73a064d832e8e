"""The rows of all sources of one key, in order."""

import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.readers.sources import Source
from nemo_lite.data.rows import cells
from nemo_lite.data.rows.columns import TURN_FIELDS, Columns
from nemo_lite.data.rows.fields import FieldReader
from nemo_lite.data.rows.label_names import spelling_notes
from nemo_lite.data.rows.records import Survey, cache_records, read_batch
from nemo_lite.data.values import at, listed
from nemo_lite.support.errors import NemoLiteError


@dataclass
class Row:
    place: str  # "train.jsonl, line 12"
    original: dict[str, Any]  # as the file has it
    fields: dict[str, Any]  # under our names, without nulls


class Rows:
    """Holds paths, not rows, so it is cheap to send to a worker. A row is checked when it is read."""

    def __init__(self, notes: list[str]) -> None:
        self.notes = notes
        self._batches: list[tuple[Path, int, FieldReader]] = []  # each with its file and its number there
        self._starts = [0]  # the first row of each batch, and then the number of rows

    def append(self, path: Path, batch_sizes: list[int], reader: FieldReader) -> None:
        for index, size in enumerate(batch_sizes):
            self._batches.append((path, index, reader))
            self._starts.append(len(self) + size)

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
            (path, batch, reader), offset = self._batches[index], self._starts[index]
            for place, record in read_batch(path, batch, start - offset, stop - offset):
                with at(place):
                    fields = reader.read(record)
                yield Row(place, record, fields)
            start = self._starts[index + 1]


def read_rows(sources: list[Source], data: DataSettings, cache_dir: Path) -> Rows:
    key, repeats = sources[0].key, Counter(source.name for source in sources)
    notes = [f"{key} names {name} {n} times, so its rows repeat." for name, n in repeats.items() if n > 1]
    parts = [(source.name, *cache_records(source, data, cache_dir)) for source in sources]
    notes += [f"{name} has no rows." for name, _, survey in parts if not survey.batch_sizes]
    parts = [(name, path, survey) for name, path, survey in parts if survey.batch_sizes]
    surveys = [survey for *_, survey in parts]
    names = ", ".join(list(repeats)[:3]) + (", ..." if len(repeats) > 3 else "")
    if not parts:
        raise NemoLiteError(f"{key}: there are no rows in {names}.")

    # One rename serves all keys and sources, of which some may have our name already.
    all_columns = list({column: None for survey in surveys for column in survey.columns})
    Columns(data.columns).check_renames(key, names, all_columns, may_be_ours=key != "data.train")
    for name, _, survey in parts:
        _check(key, name, survey, notes)
    label_type = cells.label_type([s.cell_kinds["label"] for s in surveys if "label" in s.cell_kinds], notes)
    notes += spelling_notes({name: place for s in surveys for name, place in s.label_names.items()})
    rows = Rows(notes)
    for _, path, survey in parts:
        conversation_fields = frozenset(
            ours
            for ours, kinds in survey.cell_kinds.items()
            if ours in TURN_FIELDS and cells.holds_conversations(ours, kinds, survey.is_json, notes)
        )
        columns = Columns(data.columns, survey.columns)
        reader = FieldReader(columns, label_type if survey.has_cells else None, conversation_fields)
        rows.append(path, survey.batch_sizes, reader)
    return rows


def _check(key: str, name: str, survey: Survey, notes: list[str]) -> None:
    if not survey.has_content:
        raise NemoLiteError(
            f"{key}: {name} has no messages, prompt, chosen, text, instruction or query. Its columns are "
            f"{listed(survey.columns)}. Name yours as in +data.columns.text=YOUR_COLUMN."
        )
    for ours in ("label", "margin"):
        if ours in survey.cell_kinds:
            cells.check_decimal_marks(ours, survey.cell_kinds[ours])
    notes += survey.notes
    notes += [
        f"{name}: {ours} is empty in every row." for ours, filled in survey.filled.items() if not filled
    ]
    notes += [
        f"{place}: its {part} is not used. It only joins a conversation that is built from a query or an "
        "instruction; +data.columns.query=YOUR_COLUMN asks for that."
        for part, place in survey.unused_parts.items()
    ]
