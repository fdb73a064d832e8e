"""Check a record's values, and give them our field names."""

import math
from dataclasses import dataclass, field
from typing import Any

from nemo_lite.data.rows import cells, dialects
from nemo_lite.data.rows.columns import CONTENT_FIELDS, FIELDS, FOREIGN, TURN_FIELDS, Columns
from nemo_lite.data.rows.conversations import UNREAD, conversation, is_conversation, only_repeats
from nemo_lite.data.rows.token_rows import read_token_row
from nemo_lite.data.rows.tools import tool_schemas
from nemo_lite.data.values import FAULTS, RowFault, as_weight, cause_of, show, structure, truth


@dataclass
class Row:
    place: str  # "train.jsonl, line 12"
    original: dict[str, Any]  # As the file has it.
    fields: dict[str, Any]  # Under our names, without nulls.
    unread: list[str] = field(default_factory=list)  # Phrases such as "the message key 'id'".
    # The fields of `data.columns` that the row fills and that a task must still read. A part such as `query`
    # is not among them once it has become a message.
    renamed: set[str] = field(default_factory=set)
    lacks_answer: bool = False  # The column that `data.columns` names as the answer holds a null.
    has_no_winner: bool = False  # That column is `best`, where a null is no loss.
    fault: str | None = None  # Why the row is bad. It then has no fields.


@dataclass(frozen=True)
class FieldReader:
    """Reads the rows of one source, with the types that were found for its columns as a whole."""

    columns: Columns
    label_type: cells.LabelType | None  # It is None if the file has types of its own.
    conversation_fields: frozenset[str]  # The strings in these fields are conversations in JSON.

    def read(self, place: str, record: dict[str, Any] | str) -> Row:
        if isinstance(record, str):
            return Row(place, {}, {}, fault=record)
        try:
            row = self._read(place, record)
        except FAULTS as fault:
            row = Row(place, record, {}, fault=cause_of(fault))
        answers = self.columns.renamed_in_source & dialects.SINGLE_ANSWERS
        row.lacks_answer = bool(answers) and answers <= self.columns.null_renames(record)
        if answers and self.columns.trains_on_best:
            row.has_no_winner = row.lacks_answer
            _leave_only_the_winner(row)
        return row

    def _read(self, place: str, record: dict[str, Any]) -> Row:
        values = {}
        for ours, value in self.columns.pick(record).items():
            if (checked := self._checked(ours, value)) is not None:
                values[ours] = checked
        named = self.columns.renamed_in_source
        given = {name for name in named if values.get(name) not in (None, "", [])}
        dialects.drop_other_formats(values, named)
        ignored = given.intersection(dialects.unused_parts(values, self.columns.renames)) if given else set()
        given &= values.keys()
        dialects.read_other_trainers_columns(values, named)
        dialects.join_parts(values, self.columns.renames)
        # These two are gone if they have become part of a conversation under another name.
        given -= {"completion", "messages"} - values.keys()
        leftovers: tuple[str, ...] = FOREIGN
        if "input_ids" in values and values.keys().isdisjoint(CONTENT_FIELDS):
            read_token_row(values)
        else:
            leftovers += ("input_ids",)
        foreign = [name for name in leftovers if values.pop(name, None) not in (None, "", [])]
        unread = [f"the column {name!r}" for name in foreign]
        for ours in ("messages", *TURN_FIELDS):
            if is_conversation(values.get(ours)):
                unread += [name for message in values[ours] for name in message.pop(UNREAD, ())]
        fields = {ours: value for ours, value in values.items() if ours in FIELDS}
        # The parts of a prompt in a row of plain text have a warning of their own, from `unused_parts`.
        parts = [
            part
            for part in ("query", "input", "response")
            if part in values and any(map(is_conversation, fields.values()))
            if not only_repeats(values[part], fields.values())
        ]
        unread += [f"the field {part!r}, as the row has a conversation of its own" for part in parts]
        return Row(place, record, fields, unread, given & {*FIELDS, *ignored, *foreign, *parts})

    def _checked(self, ours: str, value: Any) -> Any:
        is_structure = ours in ("messages", "tools", "chat_template_kwargs", *self.conversation_fields)
        if is_structure and isinstance(value, str) and not value.strip():
            return None
        if ours == "messages" or (ours in self.conversation_fields and isinstance(value, str)):
            return conversation(value, ours)
        if ours in TURN_FIELDS:
            return _turns(value, ours)
        if ours == "label":
            return _label(cells.typed_label(value, self.label_type) if self.label_type else value)
        if ours == "margin":
            return _margin(cells.typed_margin(value) if self.label_type else value)
        if ours == "weight":
            return None if value == "" else as_weight(value)
        if ours == "tools":
            return tool_schemas(value, ours) or None
        if ours == "chat_template_kwargs":
            if not isinstance(options := structure(value, ours), dict | None):
                raise RowFault(f"chat_template_kwargs must be an object, but is {show(value)}")
            return {name: option for name, option in (options or {}).items() if option is not None} or None
        if ours == "text" and not isinstance(value, str):
            raise RowFault(f"text must be a string, but is {show(value)}")
        return value


def _leave_only_the_winner(row: Row) -> None:
    """The earlier turns were the winner's prompt, and a label judged the answer that it replaces."""
    for message in row.fields.get("messages", [])[:-1]:
        if message["role"] == "assistant":
            message["weight"] = 0
    if "label" not in row.renamed and "input_ids" not in row.fields:
        row.fields.pop("label", None)


def as_bool(value: Any) -> bool:
    """A label that says whether an answer is desirable."""
    if (is_true := truth(value)) is None:
        raise RowFault(f"the label must be true/false, yes/no or 1/0, but is {show(value)}")
    return is_true


def _turns(value: Any, ours: str) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(type(token) is int and token >= 0 for token in value):
        return value
    if isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict)):
        return conversation(value, ours)
    raise RowFault(f"{ours} must be text, a list of messages or a list of token ids, but is {show(value)}")


def _label(value: Any) -> Any:
    if value is None:
        return None
    for item in value if isinstance(value, list) else [value]:
        if not (isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item))):
            raise RowFault(
                f"label must be a name, a finite number or a list of those, but is {show(value)}. "
                "+data.columns.label=null leaves the column unread"
            )
    return value


def _margin(value: Any) -> Any:
    # The bound is float32's, in which the loss reads it.
    if value is not None and not (type(value) in (int, float) and abs(value) < 3e38):
        raise RowFault(
            f"margin must be a finite number, but is {show(value)}. "
            "+data.columns.margin=null leaves the column unread"
        )
    return value
