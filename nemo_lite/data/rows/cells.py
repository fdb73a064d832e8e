"""What a column of strings holds. The whole column decides, so equal cells never get different types."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from nemo_lite.data.rows.columns import TURN_FIELDS
from nemo_lite.data.rows.conversations import is_conversation
from nemo_lite.data.values import RowFault, parse_embedded, show
from nemo_lite.support.errors import NemoLiteError

type LabelType = Literal["int", "float", "list", "str"]

# The groups of _NUMBER name the kinds of number: 3 is "int", 3.0 "whole", 3.5 "point" and 3,5 "comma".
_WHOLE, _EXPONENT = r"(?:0|[1-9][0-9]*)", r"(?:[eE][-+]?[0-9]+)"
_NUMBER = re.compile(
    r"(?P<int>0|-?[1-9][0-9]{0,17})"
    rf"|(?P<whole>-?{_WHOLE}\.0)"
    rf"|(?P<point>[-+]?(?:(?:{_WHOLE}?\.[0-9]+|{_WHOLE}\.){_EXPONENT}?|{_WHOLE}[eE][-+][0-9]+))"
    rf"|(?P<comma>[-+]?{_WHOLE},[0-9]+{_EXPONENT}?)"
)
_FORMATTED_NUMBER = re.compile(r"(?=.*[0-9])(?=.*[.,%])[-+\u2212(]?[$€£]?[0-9.,'\s]+[%$€£)-]?")
_IDS = re.compile(r"\[\s*\d[\d,\s]*\]")
_CONVERSATION = re.compile(r"""\s*\[\s*\{.{0,200}?["'](?:role|from|content|value)["']\s*:""", re.I | re.S)


@dataclass
class CellKinds:
    """How many cells of each kind a column has, and the first of each with its place."""

    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, kind: str, cell: str, place: str) -> None:
        if kind not in self.counts:
            self.counts[kind], self.first[kind] = 0, f"{place} has {show(cell)}"
        self.counts[kind] += 1


def holds_conversation(value: Any) -> bool:
    """Whether a value that is not checked yet is a message, a list of them, or such a list's JSON."""
    if isinstance(value, str):
        return bool(_CONVERSATION.match(value))
    return isinstance(value, dict) or is_conversation(value)


def kind_of(ours: str, value: Any, delimiter: str | None) -> str | None:
    """The kind of a cell, in the columns whose type the file does not state."""
    if ours not in (*TURN_FIELDS, "label", "margin") or not isinstance(value, str):
        return None
    if not (cell := value.strip()):
        return None
    if ours in TURN_FIELDS:
        return "conversation" if _CONVERSATION.match(cell) else "ids" if _IDS.fullmatch(cell) else "text"
    if delimiter is None or cell == "NaN":
        return None
    if cell == "nan":
        return "nan"
    if match := _NUMBER.fullmatch(cell):
        return "unsure comma" if match.lastgroup == "comma" and delimiter != ";" else match.lastgroup
    if cell.startswith("["):
        try:
            return "list" if isinstance(parse_embedded(cell, ours), list) else "text"
        except RowFault:
            return "formatted"
    return "formatted" if len(cell) < 40 and _FORMATTED_NUMBER.fullmatch(cell) else "text"


def check_decimal_marks(ours: str, kinds: CellKinds) -> None:
    if not kinds.counts.keys() <= {*_NUMBER.groupindex, "unsure comma", "nan"} and ours == "label":
        return
    if "unsure comma" in kinds.counts:
        raise NemoLiteError(
            f"{kinds.first['unsure comma']} as its {ours}. Outside a file with semicolons, that comma may "
            "mark decimals, thousands or a list. Write a number as 1.5 and a list as [1, 5]."
        )
    if {"point", "comma"} <= kinds.counts.keys():
        raise NemoLiteError(
            f"{kinds.first['point']} as its {ours}, but {kinds.first['comma']}. "
            "Use one decimal mark, and none for thousands."
        )


def label_type(cell_kinds: list[CellKinds], notes: list[str]) -> LabelType:
    """One type for the label cells of all sources."""
    counts: Counter[str] = sum((Counter(kinds.counts) for kinds in cell_kinds), Counter())
    first = {kind: example for kinds in reversed(cell_kinds) for kind, example in kinds.first.items()}
    # Among numbers `nan` is a missing value. Among names it may be one, such as the code of a language.
    if counts.pop("nan", 0) and "text" in counts:
        notes.append(
            f"{first['nan']} as its label, which is read as a class. A missing label is an empty cell."
        )
    if counts.keys() <= {"int"}:
        return "int"
    if counts.keys() <= {"int", "whole"}:
        notes.append(f"The labels are read as scores, not as classes, because {first['whole']}.")
    if counts.keys() <= _NUMBER.groupindex.keys():
        return "float"
    if counts.keys() == {"list"}:
        return "list"
    if "list" in counts and "text" not in counts and "formatted" not in counts:
        example = next(first[kind] for kind in counts if kind != "list")
    else:
        example = first.get("text") or first.get("formatted") or first["unsure comma"]
    if 2 * counts["text"] <= counts.total():
        notes.append(f"Every label is read as a class name, not as a number or a list, because {example}.")
    return "str"


def holds_conversations(ours: str, kinds: CellKinds, is_json: bool, notes: list[str]) -> bool:
    if kinds.counts.keys() == {"ids"}:
        notes.append(
            f"{kinds.first['ids']} as its {ours}, and the whole column looks like token ids, "
            "but is read as plain text. Token ids must be lists of numbers, in JSON Lines or Parquet."
        )
    if "conversation" not in kinds.counts:
        return False
    if len(kinds.counts) == 1 and not is_json:
        return True
    other_cell = kinds.first.get("text") or kinds.first.get("ids")
    reason = "a JSON file gives a conversation as a list" if is_json else other_cell
    notes.append(f"{kinds.first['conversation']} as its {ours}. That is read as plain text, as {reason}.")
    return False


def typed_label(cell: str, kind: LabelType) -> Any:
    if (cell := cell.strip()) in ("", "NaN") or (cell == "nan" and kind != "str"):
        return None
    if kind == "list":
        return parse_embedded(cell, "label")
    if kind == "float":
        return float(cell.replace(",", "."))
    return int(cell) if kind == "int" else cell


def typed_margin(cell: str) -> Any:
    """A number if the cell is one. Other text is handed on, to be refused with its row."""
    if match := _NUMBER.fullmatch(cell := cell.strip()):
        return int(cell) if match.lastgroup == "int" else float(cell.replace(",", "."))
    return None if cell in ("", "NaN", "nan") else cell
