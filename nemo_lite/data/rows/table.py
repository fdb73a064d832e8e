"""The rows of all sources of one key, in order."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.readers.sources import Source
from nemo_lite.data.rows import cells
from nemo_lite.data.rows.columns import TURN_FIELDS, Columns, folded, looks_meant_for_training, rename_advice
from nemo_lite.data.rows.fields import FieldReader, Row
from nemo_lite.data.rows.label_names import spelling_notes
from nemo_lite.data.rows.records import Survey, cache_records, read_batch
from nemo_lite.data.values import listed
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class _Batch:
    """The rows that are taken from one batch of a cache file."""

    path: Path
    index: int
    first: int
    count: int
    reader: FieldReader


class Rows:
    """Holds paths, not rows, so it is cheap to send to a worker. A row is checked when it is read."""

    def __init__(self, notes: list[str]) -> None:
        self.notes = notes
        self.source_names: list[str] = []
        self.source_starts: list[int] = []  # The first row of each source.
        self.faults: dict[int, str] = {}  # Those that only show when rows are compared.
        self._batches: list[_Batch] = []
        self._starts = [0]  # The first row of each batch, and then the number of rows.

    def add_source(self, name: str, parts: list[tuple[Path, list[int], FieldReader]], wanted: range) -> None:
        """Each part comes with the sizes of its batches. `wanted` counts the rows of all parts."""
        self.source_names.append(name)
        self.source_starts.append(len(self))
        start = 0
        for path, sizes, reader in parts:
            for index, size in enumerate(sizes):
                if taken := range(max(start, wanted.start), min(start + size, wanted.stop)):
                    self._batches.append(_Batch(path, index, taken.start - start, len(taken), reader))
                    self._starts.append(len(self) + len(taken))
                start += size

    def chunks(self, most_rows: int) -> list[range]:
        """Ranges that cover the rows. None crosses a batch, so long documents come a few at a time."""
        batches = [range(start, stop) for start, stop in pairwise(self._starts)]
        return [
            batch[start : start + most_rows] for batch in batches for start in range(0, len(batch), most_rows)
        ]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        return next(self.slice(index, index + 1))

    def __iter__(self) -> Iterator[Row]:
        return self.slice(0, len(self))

    def slice(self, start: int, stop: int) -> Iterator[Row]:
        """A bad row is an error here."""
        for row in self.with_faults(start, stop):
            if row.fault:
                raise NemoLiteError(f"{row.place}: {row.fault}.")
            yield row

    def with_faults(self, start: int = 0, stop: int | None = None) -> Iterator[Row]:
        """A bad row has a `fault`, and no fields."""
        wanted = range(len(self))[start:stop]
        start, stop = wanted.start, wanted.stop
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            batch, offset = self._batches[index], self._starts[index]
            span = batch.first + start - offset, batch.first + min(stop - offset, batch.count)
            for number, (place, record) in enumerate(read_batch(batch.path, batch.index, *span), start):
                row = batch.reader.read(place, record)
                yield replace(row, fields={}, fault=self.faults[number]) if number in self.faults else row
            start = self._starts[index + 1]


def read_rows(sources: list[Source], data: DataSettings, cache_dir: Path, has_rewards: bool = False) -> Rows:
    key, repeats = sources[0].key, Counter(part.name for source in sources for part in source.parts)
    is_sliced = any(any(source.bounds) for source in sources)
    notes = [
        f"{key} names {name} {count} times, so its rows repeat."
        for name, count in repeats.items()
        if count > 1 and not is_sliced
    ]
    caps = _caps(sources, data)
    read = [
        _read_parts(source, cap, data, cache_dir, notes) for source, cap in zip(sources, caps, strict=True)
    ]
    surveys = [survey for parts in read for _, survey in parts]
    names = ", ".join(list(repeats)[:3]) + (", ..." if len(repeats) > 3 else "")
    if not surveys:
        raise NemoLiteError(f"{key}: there are no rows in {names}.")

    # One rename applies to every split and source, and some of those may use our name already.
    all_columns = list({column: None for survey in surveys for column in survey.columns})
    columns = Columns(data.columns)
    for survey in surveys:
        if survey.first_fault and not survey.has_whole_row:
            raise NemoLiteError(f"{key}: no row of {survey.name} can be read. {survey.first_fault}")
    columns.check_renames(key, names, all_columns, key != "data.train", bool(data.train))
    for survey in surveys:
        _check(key, survey, notes)
    # `predict` writes a column `message`, which only parses its reply.
    passed_over = {"message"} if "finish_reason" in all_columns else set()
    if has_rewards:
        passed_over |= {name for name in all_columns if re.search("answer|target", folded(name))}
    others = [name for name in all_columns if name not in passed_over]
    if unread := [name for name in others if looks_meant_for_training(name) and not columns.knows(name)]:
        notes.append(
            f"{names}: the column(s) {listed(unread)} are not read. "
            "If one holds a field, name it as in +data.columns.FIELD=COLUMN."
        )
    label_kinds = [survey.cell_kinds["label"] for survey in surveys if "label" in survey.cell_kinds]
    label_type = cells.label_type(label_kinds, notes)
    notes += spelling_notes({name: place for survey in surveys for name, place in survey.label_names.items()})

    rows = Rows(notes)
    for source, cap, parts in zip(sources, caps, read, strict=True):
        wanted = source.select(sum(len(survey) for _, survey in parts))[:cap]
        if not wanted and any(source.bounds):
            raise NemoLiteError(f"{key}: the slice {source.name} has no rows.")
        readers = [
            (path, survey.batch_sizes, _field_reader(survey, data, label_type, notes))
            for path, survey in parts
        ]
        rows.add_source(source.name, readers, wanted)
    return rows


def _caps(sources: list[Source], data: DataSettings) -> list[int | None]:
    if not isinstance(data.max_rows, list):
        return [data.max_rows] * len(sources)
    if sources[0].key != "data.train":
        return [None] * len(sources)
    if len(data.max_rows) != len(sources):
        raise NemoLiteError(
            f"data.max_rows lists {len(data.max_rows)} caps, but data.train has {len(sources)} source(s)."
        )
    return list(data.max_rows)


def _read_parts(
    source: Source, cap: int | None, data: DataSettings, cache_dir: Path, notes: list[str]
) -> list[tuple[Path, Survey]]:
    parts, needed = [], source.rows_needed(cap)
    for part in source.parts:
        path, survey = cache_records(part, data, needed, cache_dir)
        if not survey:
            notes.append(f"{part.name} has no rows.")
            continue
        parts.append((path, survey))
        if needed is not None and not (needed := needed - len(survey)):
            break
    return parts


def _field_reader(
    survey: Survey, data: DataSettings, labels: cells.LabelType, notes: list[str]
) -> FieldReader:
    conversation_fields = frozenset(
        ours
        for ours, kinds in survey.cell_kinds.items()
        if ours in TURN_FIELDS and cells.holds_conversations(ours, kinds, survey.is_json, notes)
    )
    return FieldReader(
        Columns(data.columns, survey.columns), labels if survey.has_cells else None, conversation_fields
    )


def _check(key: str, survey: Survey, notes: list[str]) -> None:
    name = survey.name
    if not survey.has_content:
        raise NemoLiteError(
            f"{key}: {name} has no messages, prompt, chosen, text, instruction or query. Its columns are "
            f"{listed(survey.columns)}. {rename_advice(survey.columns)}"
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
