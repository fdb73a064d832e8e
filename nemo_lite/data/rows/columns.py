"""Match a row's columns with our fields. `ours` is always a field's name, and `theirs` a column's."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from nemo_lite.data.values import RowFault, listed, show
from nemo_lite.support.errors import NemoLiteError

TURN_FIELDS = ("prompt", "completion", "chosen", "rejected", "rejected_response")
FIELDS = (
    "messages",
    *TURN_FIELDS,
    "text",
    "label",
    "margin",
    "tools",
    "weight",
    "chat_template_kwargs",
    "input_ids",
)
CONTENT_FIELDS = ("messages", "prompt", "chosen", "text")  # Any row that is not tokenized yet has one.
# Alpaca's and query/response's columns, from which a conversation is built.
PARTS = ("query", "input", "response", "system", "history")
# Columns of other trainers, which `dialects` reads only in rows that have the form they belong to.
FOREIGN = (
    *("functions", "enable_thinking", "kto_tag", "chosen_messages", "rejected_messages"),
    *("preferred_output", "non_preferred_output", "attention_mask", "completion_mask", "assistant_masks"),
)
_OTHER_NAMES = {
    "conversations": "messages",
    "conversation": "messages",
    "labels": "label",
    "instruction": "query",
    "context": "input",
    "output": "response",
}
_NAMES = {name: name for name in FIELDS + PARTS + FOREIGN} | _OTHER_NAMES
# A column called weight may hold anything, such as kilograms, so only a rename makes it the row's weight.
_OURS = {name: ours for name, ours in _NAMES.items() if ours != "weight"}

_TRAINING_WORD = re.compile(
    r"(?:^|_)(?:system|instruction|tool|function|weight|loss|mask|train|reasoning|thinking|thought|cot|image"
    r"|video|audio|chosen|rejected|completion|response|answer|output|target|message|segment)s?(?:_|$)"
)
_METADATA_WORD = re.compile(
    r"(?:^|_)(?:score|rating|model|id|name|len|length|count|num|source|type|url)s?(?:_|$)"
)
_QUERY_NAMES = ("question", "problem", "input", "user", "human", "request", "q")
_REPLY_NAMES = ("answer", "solution", "response", "output", "completion", "assistant", "reply", "target", "a")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """A name without its letter case and with one kind of separator."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def looks_meant_for_training(column: str) -> bool:
    name = folded(column)
    return bool(_TRAINING_WORD.search(name) and not _METADATA_WORD.search(name))


def looks_like_a_question(column: str) -> bool:
    return folded(column) in _QUERY_NAMES


def rename_advice(columns: Iterable[str]) -> str:
    """What to tell the user of a source that has no column that we know."""
    by_name = {folded(column): column for column in columns}
    query, response = (
        next(filter(None, map(by_name.get, names)), None) for names in (_QUERY_NAMES, _REPLY_NAMES)
    )
    if query and response:
        renames = f"+data.columns.query={query.strip()} +data.columns.response={response.strip()}"
        return f"To read them as a chat, set {renames}"
    return (
        "Name yours as in +data.columns.text=YOUR_COLUMN, or for a chat as in "
        "+data.columns.query=YOUR_COLUMN +data.columns.response=YOUR_COLUMN."
    )


class Columns:
    def __init__(self, entries: dict[str, str | None], present: Iterable[str] = ()) -> None:
        """`entries` is `data.columns`. `present` lists the source's columns, once all its rows are read."""
        if unknown := [ours for ours in entries if ours not in _NAMES]:
            raise NemoLiteError(
                f"data.columns: {show(unknown[0])} is not a field. An entry is FIELD=YOUR_COLUMN, "
                f"and the fields are {', '.join(FIELDS + PARTS)}."
            )
        self.entries = {_NAMES[ours]: theirs for ours, theirs in entries.items()}
        if len(self.entries) < len(entries):
            raise NemoLiteError(f"data.columns: two of {listed(entries)} are names of the same field.")
        self.renames = {ours: theirs for ours, theirs in self.entries.items() if theirs is not None}
        self._switched_off = self.entries.keys() - self.renames.keys()
        self._renamed = set(map(folded, self.renames.values()))
        # A row that lacks a renamed column must not fall back to a column that has our name.
        in_source = set(map(folded, present))
        self.renamed_in_source = {
            ours for ours, theirs in self.renames.items() if folded(theirs) in in_source
        }
        self._matches: dict[tuple[str, ...], dict[str, str]] = {}

    @property
    def trains_on_best(self) -> bool:
        """Whether the answer is the column in which `predict` gives each row's winning sample."""
        answers = self.renamed_in_source & {"response", "completion"}
        return any(folded(self.renames[ours]) == "best" for ours in answers)

    def knows(self, column: str) -> bool:
        return folded(column) in _OURS or self.renames_column(column)

    def renames_column(self, column: str) -> bool:
        return folded(column) in self._renamed

    def has_competing_form(self, columns: Iterable[str]) -> bool:
        """Whether the row has other columns that a task could read in place of the renamed ones."""
        fields = {_OURS.get(folded(column)) for column in columns if not self.renames_column(column)}
        if self.renames.keys() & {"completion", "response"}:
            fields |= self.renames.keys() & {"messages", "chosen", "text"}
        return bool(self.renames and fields & {*CONTENT_FIELDS, "completion", "response"})

    def null_renames(self, record: dict[str, Any]) -> set[str]:
        """The renamed fields for which the row has a null."""
        nulls = {folded(column) for column, value in record.items() if value is None}
        return {ours for ours, theirs in self.renames.items() if folded(theirs) in nulls}

    def pick(self, record: dict[str, Any]) -> dict[str, Any]:
        """The row's values under our names, without nulls."""
        columns = tuple(
            column for column, value in record.items() if value is not None and self.knows(column)
        )
        if columns not in self._matches:
            self._matches[columns] = self._match(columns)
        return {ours: record[theirs] for ours, theirs in self._matches[columns].items()}

    def _match(self, columns: tuple[str, ...]) -> dict[str, str]:
        candidates: dict[str, list[str]] = {}
        for ours, theirs in self.renames.items():
            alike = [column for column in columns if folded(column) == folded(theirs)]
            if alike:
                candidates[ours] = [theirs] if theirs in alike else alike
        taken = {column for found in candidates.values() for column in found}
        settled = self.renamed_in_source | self._switched_off | candidates.keys()
        for column in columns:
            if column not in taken and (field := _OURS.get(folded(column))) and field not in settled:
                candidates.setdefault(field, []).append(column)
        for ours, found in candidates.items():
            if len(found) > 1:
                raise RowFault(
                    f"the columns {listed(found)} could each be the {ours}. "
                    f"Choose one with +data.columns.{ours}={found[0]}"
                )
        return {ours: found[0] for ours, found in candidates.items()}

    def check_renames(
        self, key: str, name: str, columns: list[str], may_be_ours: bool, is_training: bool
    ) -> None:
        """Refuse a rename of a missing column. With `may_be_ours`, a column under our own name will do."""
        present = set(map(folded, columns))
        fields = {"weight", *map(_OURS.get, present)}
        # A run that trains on other answers, such as `best`, validates on rows with their own.
        if is_training and fields & {"messages", "completion", "response"}:
            fields |= {"response", "completion"}
        for ours, theirs in self.renames.items():
            has_our_name = may_be_ours and ours in fields
            if folded(theirs) not in present and not has_our_name:
                raise NemoLiteError(
                    f"data.columns.{ours}: {name} ({key}) has no column {show(theirs)}. "
                    f"It has {listed(columns)}."
                )
