"""JSON Lines and JSON arrays, a row at a time. The content decides which, as suffixes often mislead."""

import math
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from nemo_lite.data.readers.reading import Reading, Records
from nemo_lite.data.values import DECODER, RowFault, at, show, without_repeated_keys
from nemo_lite.support.errors import NemoLiteError


def read_json(path: Path, name: str, reading: Reading) -> Records:
    reading.is_json = True
    records = _by_line(reading.lines(path, name), name, reading)
    first = list(islice(records, 2))
    if len(first) == 1 and (key := _wrapping_key(first[0][1], reading)):
        reading.notes.append(f"{name}: the rows are read from the list {show(key)}.")
        return ((f"{name}, row {number}", row) for number, row in enumerate(first[0][1][key], 1))
    return chain(first, records)


def _by_line(lines: Iterator[str], name: str, reading: Reading) -> Records:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with at(place := f"{name}, line {number}"):
            try:
                row = DECODER.decode(line.strip()) if line.lstrip().startswith("{") else None
            except ValueError:
                row = None
        if row is None:  # An array or a row of several lines starts here, or else the line is broken.
            yield from _streamed(chain([line], lines), name, place, reading)
        else:
            yield place, row


def _streamed(lines: Iterator[str], name: str, first_place: str, reading: Reading) -> Records:
    """Stream the rest of the file, holding one row at a time. This is slower, and has no line numbers."""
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
                    if not isinstance(row := _plain(item), dict):
                        raise RowFault(f"a row must be a JSON object, {{...}}, but this is {show(row)}")
                yield place, row
                count, row_length = count + 1, 0
                place = f"{name}, row {count + 1}"
                if not is_array:
                    place += f" counted from {first_place.rpartition(', ')[2]}"
    except (ValueError, OSError) as error:
        failure = failure or NemoLiteError(f"{place}: not valid JSON ({error}).")
    if failure:
        raise failure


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
