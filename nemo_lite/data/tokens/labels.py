"""A classifier's labels: what they are, how a head's outputs stand for them, and each row's numbers."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nemo_lite.config.labels import LabelSpace, ProblemType
from nemo_lite.data.rows.cells import kind_of
from nemo_lite.data.rows.table import Rows
from nemo_lite.data.values import RowFault, cause_of, listed, show
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError

SINGLE: ProblemType = "single_label_classification"
MULTI: ProblemType = "multi_label_classification"
REGRESSION: ProblemType = "regression"
_FLOAT32_MAX = 3.4e38
_TYPE_NAMES = {str: "text", bool: "true or false"}
_NO_LABEL = "the row has no label. If its column has another name, set +data.columns.label=NAME."
_RESET = "Set model.reset_head=true to train a new head."


def numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def head_of(source: ModelSource) -> LabelSpace | None:
    if (size := source.head_size) is None:
        return None
    id2label = source.config.get("id2label") or {}
    names = tuple(str(id2label.get(str(index), default)) for index, default in enumerate(numbered(size)))
    return LabelSpace(source.config.get("problem_type"), names)


def describe(space: LabelSpace) -> str:
    if space.problem_type == REGRESSION:
        return f"The labels are read as regression, {len(space.names)} for each row."
    return f"The labels are read as {space.problem_type}, with the classes {listed(space.names)}."


def is_hidden(label: Any, space: LabelSpace) -> bool:
    """Benchmarks hide the classes of their test rows behind -1."""
    return label == -1 and space.problem_type == SINGLE and "-1" not in space.names


def check_head_size(head: LabelSpace | None, size: int, what: str) -> None:
    if head and len(head.names) != size:
        raise NemoLiteError(f"model.path has a head of size {len(head.names)}, but {what} {size}. {_RESET}")


@dataclass
class _LabelFacts:
    """What the training labels hold, each fact with the place where it was first seen."""

    forms: dict[str, str] = field(default_factory=dict)  # The keys are "one value" and "a list".
    types: dict[str, str] = field(default_factory=dict)
    widths: dict[int, str] = field(default_factory=dict)
    classes: dict[Any, str] = field(default_factory=dict)
    has_floats: bool = False
    fraction: str | None = None  # The place of the first float that is not whole.

    def add(self, place: str, label: Any) -> None:
        values, form = _values(label), "a list" if isinstance(label, list) else "one value"
        types = [_TYPE_NAMES.get(type(value), "a number") for value in values]
        for seen, own in (self.forms, [form]), (self.types, types):
            kinds = seen | {each: place for each in own if each not in seen}
            if len(kinds) > 1:
                (first, first_place), (second, _) = list(kinds.items())[:2]
                raise RowFault(
                    f"the label {show(label)} is {second}, but that of {first_place} is {first}. "
                    "Labels must be of one type."
                )
        self.forms.setdefault(form, place)
        self.widths.setdefault(len(values), place)
        for value, kind in zip(values, types, strict=True):
            self.types.setdefault(kind, place)
            self.has_floats |= isinstance(value, float)
            if isinstance(value, float) and not value.is_integer():
                self.fraction = self.fraction or place
            elif not self.fraction:  # A regression's values are no classes, and may be millions.
                self.classes.setdefault(int(value) if isinstance(value, float) else value, place)

    def add_all(self, rows: Rows) -> dict[int, str]:
        """The faults of the rows whose labels do not fit, by their numbers."""
        faults = {}
        for number, row in enumerate(rows.with_faults()):
            try:
                if not row.fault:
                    self.add(row.place, row.fields.get("label"))
            except RowFault as fault:
                faults[number] = cause_of(fault)
        return faults

    @property
    def is_multi_hot(self) -> bool:
        """Lists of one length that hold only 0 and 1 are multi-hot vectors, and not lists of classes."""
        return (
            "a list" in self.forms
            and not self.fraction
            and len(self.widths) == 1
            and min(self.widths) > 1
            and set(self.classes) <= {0, 1}
        )

    def problem_type(self) -> ProblemType:
        if "a list" not in self.forms:
            return REGRESSION if self.has_floats else SINGLE
        return REGRESSION if self.fraction or (self.has_floats and not self.is_multi_hot) else MULTI


def infer_label_space(rows: Rows, asked: ProblemType | None, head: LabelSpace | None) -> LabelSpace:
    """Infer the problem and the classes from the training rows. `head` is the model's, if it is kept.

    Rows whose labels have another type than most are marked as bad.
    """
    faults = (facts := _LabelFacts()).add_all(rows)
    if 2 * len(faults) > len(rows):  # The first label set the type, and may itself be the odd one.
        with suppress(RowFault):
            other = rows[max(faults)]
            (theirs := _LabelFacts()).add(other.place, other.fields.get("label"))
            facts, faults = min(
                (facts, faults), (theirs, theirs.add_all(rows)), key=lambda each: len(each[1])
            )
    rows.faults |= faults
    problem = asked or facts.problem_type()
    if not asked and head and head.problem_type in (REGRESSION, MULTI) and problem == SINGLE:
        problem = head.problem_type if "a number" in facts.types or head.problem_type == MULTI else problem

    if problem == REGRESSION or (problem == MULTI and facts.is_multi_hot):
        if "text" in facts.types:
            raise NemoLiteError(f"{facts.types['text']}: the label is text, but regression needs numbers.")
        width, *others = facts.widths
        if others or not width:
            place = facts.widths[others[0] if others else 0]
            raise NemoLiteError(
                f"{place}: regression needs the same number of values, at least one, in every label."
            )
        check_head_size(head, width, "the labels need")
        return LabelSpace(problem, head.names if head else numbered(width))

    if facts.fraction:
        raise NemoLiteError(f"{facts.fraction}: the label is a fraction, but {problem} needs classes.")
    if problem == SINGLE and (lists := facts.widths.keys() - {1}):
        raise NemoLiteError(
            f"{facts.widths[min(lists)]}: the label is a list, but {problem} needs one class."
        )
    names = tuple(map(str, sorted(facts.classes)))
    if head:
        names = _fit_head(head, names, facts)
    if len(names) < (2 if problem == SINGLE else 1):
        found = f"only the class {names[0]!r}" if names else "no class"
        raise NemoLiteError(f"data.train has {found}, so a classifier has nothing to tell apart.")
    return LabelSpace(problem, names)


def refuse_scores_as_classes(space: LabelSpace, rows: Callable[[], Rows]) -> None:
    """One cell such as `n/a` or `1,250.75` turns a column of scores into names, with a class for each."""
    kinds = {name: kind_of("label", name, delimiter=";") for name in space.names}
    fractions = sum(kind in ("point", "comma") for kind in kinds.values())
    odd = [name for name, kind in kinds.items() if kind in ("text", "formatted")]
    if space.problem_type != SINGLE or not odd or 2 * fractions <= len(kinds):
        return
    for row in rows().with_faults():
        if (label := row.fields.get("label")) in odd:
            raise NemoLiteError(
                f"{row.place} has {show(label)} as its label, but most labels are numbers with a fraction. "
                "If they are scores, write each as a plain number, such as 1250.75, or delete its row. "
                f"If they are classes, set task.problem_type={SINGLE}."
            )


def _fit_head(head: LabelSpace, names: tuple[str, ...], facts: _LabelFacts) -> tuple[str, ...]:
    """A kept head keeps the meaning of each output."""
    if set(names) <= set(head.names):
        return head.names
    if "a number" in facts.types and not _has_number(head.names):  # The labels are indices of its outputs.
        if max(facts.classes) < len(head.names):
            check_head_size(head, max(facts.classes) + 1, "the labels need")
        return head.names
    check_head_size(head, len(names), "the labels need")
    if head.names == numbered(len(names)):
        return names
    label, place = next(item for item in facts.classes.items() if str(item[0]) not in head.names)
    raise NemoLiteError(
        f"{place}: the model's head has no class {label!r} (it has {listed(head.names)}). {_RESET}"
    )


class LabelEncoder:
    def __init__(self, space: LabelSpace, head: LabelSpace | None) -> None:
        self.space = space
        self.width = 1 if space.problem_type == SINGLE else len(space.names)
        self._index_of = {name: index for index, name in enumerate(space.names)}
        # A numeric label may be an index into a kept head, but not into classes that we have just sorted.
        self._takes_indices = head is not None and head.names == space.names and not _has_number(space.names)

    def encode(self, label: Any) -> list[float]:
        values = _values(label)
        if self.space.problem_type == MULTI:
            if self._is_multi_hot(values):
                return values
            marked = [0.0] * self.width
            for value in values:
                marked[self._class_index(value)] = 1.0
            return marked
        if len(values) != self.width:
            raise RowFault(f"the label has {len(values)} values, but the head needs {self.width}.")
        if self.space.problem_type == SINGLE:
            return [self._class_index(values[0])]
        if any(isinstance(value, str) for value in values):
            raise RowFault(f"the label {show(label)} is text, but regression needs numbers.")
        return values

    def _is_multi_hot(self, values: list[Any]) -> bool:
        if len(values) != self.width or self.width < 2:
            return False
        if not self._takes_indices and self.space.names != numbered(self.width):
            return False
        return all(not isinstance(value, str) and 0 <= value <= 1 for value in values)

    def _class_index(self, value: Any) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if (index := self._index_of.get(str(value))) is not None:
            return index
        names = self.space.names
        if isinstance(value, int) and self._takes_indices:
            if 0 <= value < len(names):
                return int(value)
            raise RowFault(f"the label {value} is outside the head's range, 0 to {len(names) - 1}. {_RESET}")
        raise RowFault(f"the label {show(value)} is no class seen in training ({listed(names)}).")


def _values(label: Any) -> list[Any]:
    if label is None or label == "":
        raise RowFault(_NO_LABEL)
    values = label if isinstance(label, list) else [label]
    for value in values:
        if not isinstance(value, str) and not abs(value) < _FLOAT32_MAX:
            raise RowFault(f"the label {show(label)} is too large for float32.")
    return values


def _has_number(names: tuple[str, ...]) -> bool:
    """Where a class is named by a number, a numeric label is read as a name and never as an index."""
    return any(re.fullmatch(r"-?\d+", name) for name in names)
