"""Strict JSON, the limits on a row, and how a row's faults and values appear in messages."""

import ast
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nemo_lite.support.errors import NemoLiteError

MAX_DEPTH = 64
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NUMPY_ARRAY = re.compile(r"\A\[(?:\{'.*\}\s+\{'|\s*-?\d+\s+-?\d|.*: array\(\[)", re.S)
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_TRUTHS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
_brief = reprlib.Repr(maxlevel=2, maxstring=60, maxlist=4, maxdict=4)


class RowFault(Exception):
    """What is wrong with a row, raised by code that does not know the row's place. `at` adds the place."""


FAULTS = RowFault, RecursionError


def cause_of(fault: Exception) -> str:
    return TOO_DEEP if isinstance(fault, RecursionError) else str(fault).removesuffix(".")


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except FAULTS as fault:
        raise NemoLiteError(f"{place}: {cause_of(fault)}.") from None


def show(value: Any) -> str:
    return _brief.repr(value)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(show(name) for name in names[:30]) + (", ..." if len(names) > 30 else "")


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


def encode(value: Any, check_length: Callable[[int], None] = lambda _: None) -> bytes:
    """`value` as JSON. `check_length` gets its number of characters."""
    text = _ENCODER.encode(value)
    check_length(len(text))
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
            if _NUMPY_ARRAY.search(text):
                raise RowFault(
                    f"{what} holds an array as pandas prints it, without commas and perhaps cut short: "
                    f"{show(text)}. Use the Parquet file that it came from, or write JSON Lines"
                ) from None
            raise RowFault(f"{what} is not valid JSON ({error}): {show(text)}") from None
    _check_depth(value, text)
    if _SURROGATE_ESCAPE.search(text):
        encode(value)
    return value


def structure(value: Any, what: str) -> Any:
    """Read a value that must be a list or an object. If it is a string, the string holds its JSON."""
    return parse_embedded(value, what) if isinstance(value, str) else value


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = structure(value, what)
    if value is None:
        return []
    items = [structure(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise RowFault(f"{what} must be a list of objects, but is {show(value)}")
    return items


def truth(value: Any) -> bool | None:
    """What a flag or a yes-or-no label says, or None if it is neither true nor false."""
    return _TRUTHS.get(str(value).strip().casefold())


def as_weight(value: Any) -> float:
    """A row's or a message's weight. A flag counts as 0 or 1, and a cell's text as its number."""
    if (is_trained := truth(value)) is not None:
        return int(is_trained)
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (weight := float(value)) < 1e18:  # The product of two weights must fit float32.
            return weight
    raise RowFault(f"weight must be a finite number from 0, but is {show(value)}")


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
