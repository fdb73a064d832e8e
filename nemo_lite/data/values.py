"""Strict JSON, the limits on a row, and how a row's faults and values appear in messages."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nemo_lite.support.errors import NemoLiteError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_brief = reprlib.Repr(maxlevel=2, maxstring=60, maxlist=4, maxdict=4)


class RowFault(Exception):
    """What is wrong with a row, raised by code that does not know the row's place. `at` adds the place."""


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except RowFault as fault:
        raise NemoLiteError(f"{place}: {str(fault).removesuffix('.')}.") from None
    except RecursionError:
        raise NemoLiteError(f"{place}: {TOO_DEEP}.") from None


def show(value: Any) -> str:
    return _brief.repr(value)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(show(name) for name in names[:30]) + ", ..." * (len(names) > 30)


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*found, None], strict=False) if key != kept)
        raise RowFault(f"the key {show(repeated)} stands twice in one object")
    return found


# Python and pandas write NaN for a missing value.
DECODER = json.JSONDecoder(
    object_pairs_hook=without_repeated_keys,
    parse_constant=lambda name: None if name == "NaN" else float(name),
)
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)


def encode(value: Any) -> bytes:
    """`value` as JSON, if it is within the limits."""
    text = _ENCODER.encode(value)
    if len(text) > MAX_ROW_CHARACTERS:
        raise RowFault(TOO_LONG)
    _check_depth(value, text)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RowFault(f"the text holds {show(text[error.start])}, which is half of a character") from None


def parse_embedded(text: str, what: str) -> Any:
    """The structure that a string holds: JSON, or Python's spelling of it, which pandas writes to CSV."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise RowFault(TOO_DEEP) from None
    except ValueError as error:
        if (value := _python_literal(text.strip())) is None:
            raise RowFault(f"{what} is not valid JSON ({error}): {show(text)}") from None
    _check_depth(value, text)
    if _SURROGATE_ESCAPE.search(text):
        encode(value)
    return value


def _python_literal(text: str) -> Any:
    if not text.startswith(("[", "{")):
        return None
    try:
        value = json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    # Python reads NumPy's ['a' 'b'] as ['ab'], so only what it would write itself is trusted.
    return value if repr(value).replace(" ", "") == text.replace(" ", "") else None


def _check_depth(value: Any, text: str) -> None:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise RowFault(TOO_DEEP)
