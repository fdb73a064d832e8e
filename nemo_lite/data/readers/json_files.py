"""JSON Lines and JSON arrays, a row at a time. The content decides which, as suffixes often mislead."""

import json
import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from nemo_lite.data.readers.reading import Reading, Records
from nemo_lite.data.values import DECODER, FAULTS, RowFault, at, cause_of, show, without_repeated_keys
from nemo_lite.support.errors import NemoLiteError

_LINES_THAT_TELL_THE_FORM = 30


class _NotJson(NemoLiteError):
    pass


def read_json(path: Path, name: str, reading: Reading) -> Records:
    reading.is_json = True
    numbered = ((number, line) for number, line in enumerate(reading.lines(path, name), 1) if line.strip())
    top = list(islice(numbered, 1))
    if top and not top[0][1].lstrip().startswith("[") and not _is_object(top[0][1]):
        top += islice(numbered, _LINES_THAT_TELL_THE_FORM)
    if 2 * sum(_is_object(line) for _, line in top) >= len(top):
        records = _by_line(chain(top, numbered), name, reading)
    else:
        records = _streamed(reading.lines(path, name), name, f"{name}, line {top[0][0]}", reading)
    first = list(islice(records, 2))
    if len(first) == 1 and isinstance(only := first[0][1], dict) and (key := _wrapping_key(only, reading)):
        reading.notes.append(f"{name}: the rows are read from the list {show(key)}.")
        return ((f"{name}, row {number}", row) for number, row in enumerate(only[key], 1))
    return chain(first, records)


def _is_object(line: str) -> bool:
    return not line[0].isspace() and _decoded(line) is not None


def _decoded(line: str) -> dict[str, Any] | str | None:
    """The line's object or its fault, or None if the line is not one whole object."""
    try:
        return DECODER.decode(line.strip()) if line.lstrip().startswith("{") else None
    except FAULTS as fault:
        return cause_of(fault)
    except ValueError:
        return None


def _by_line(lines: Iterator[tuple[int, str]], name: str, reading: Reading) -> Records:
    """A broken line is one bad row, and the lines after it are read all the same."""
    current = next(lines, None)

    def block(first: str) -> Iterator[str]:
        """A line, and those that go on with it: they are indented further, or close a bracket."""
        nonlocal current
        yield (last := first)
        while (current := next(lines, None)) is not None:
            is_inside = _indent(current[1]) > _indent(first) or current[1].lstrip().startswith(("}", "]"))
            if last.endswith("\n") and not is_inside:
                return
            yield (last := current[1])

    while current is not None:
        place, line = f"{name}, line {current[0]}", current[1]
        if (row := _decoded(line)) is not None:
            yield place, row
            current = next(lines, None)
            continue
        its_lines = block(line)
        try:
            yield from [(place, row) for _, row in _streamed(its_lines, name, place, reading)]
        except _NotJson:
            yield place, f"not valid JSON{_complaint(line)}: {show(line.strip())}"
        deque(its_lines, maxlen=0)


def _complaint(line: str) -> str:
    try:
        json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        return f" ({error.msg.removesuffix(' at')} at column {error.colno})"
    return ""


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _streamed(lines: Iterator[str], name: str, first_place: str, reading: Reading) -> Records:
    """Stream the lines, holding one row at a time. This is slower, and has no line numbers."""
    import json_stream
    from json_stream.select_tokenizer import default_tokenizer

    place, count, row_length = first_place, 0, 0
    failure: Exception | None = None

    def chunks() -> Iterator[str]:
        nonlocal row_length, failure
        try:
            for line in lines:
                # `cat` puts a file's byte-order mark right behind a row that has no line end.
                line = line.replace('}\ufeff{"', '}{"')
                for start in range(0, len(line), 4096):
                    row_length += min(4096, len(line) - start)
                    reading.check_length(row_length // 2, place)  # Half of it may be indentation.
                    yield line[start : start + 4096]
        except (NemoLiteError, OSError) as error:
            failure = error  # The tokenizer would turn it into a string.

    def tokens(file: Any) -> Iterator[Any]:
        """Leave out a comma before a closing bracket, which hand-edited arrays often have."""
        # A token is a kind and a value. The kind of punctuation is 0.
        pairs = pairwise(chain(default_tokenizer(file), [None]))
        return (token for token, following in pairs if (token, following) != ((0, ","), (0, "]")))

    try:
        for value in json_stream.load_many(chunks(), tokenizer=tokens):
            if is_array := isinstance(value, json_stream.base.TransientStreamingJSONList):
                place = f"{name}, row {count + 1}"
            for item in value if is_array else [value]:
                with at(place):
                    row = _row(item)
                yield place, row
                count, row_length = count + 1, 0
                place = f"{name}, row {count + 1}"
                if not is_array:
                    place += f" counted from {first_place.rpartition(', ')[2]}"
    except (ValueError, OSError) as error:
        failure = failure or _NotJson(f"{place}: not valid JSON ({error}).")
    if failure:
        raise failure


def _row(item: Any) -> dict[str, Any] | str:
    try:
        row = _plain(item)
    except RowFault as fault:
        return cause_of(fault)
    return row if isinstance(row, dict) else f"a row must be a JSON object, {{...}}, but this is {show(row)}"


def _plain(value: Any) -> Any:
    if hasattr(value, "items"):
        return without_repeated_keys([(key, _plain(item)) for key, item in value.items()])
    if hasattr(value, "read_all"):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _wrapping_key(record: dict[str, Any], reading: Reading) -> str | None:
    """The key of the rows in a file such as {"version": 1, "data": [...]}."""
    lists = [key for key, value in record.items() if isinstance(value, list) and value]
    if len(lists) != 1 or any(map(reading.is_known, record)):
        return None
    are_rows = all(isinstance(row, dict) and any(map(reading.is_known, row)) for row in record[lists[0]])
    return lists[0] if are_rows else None
