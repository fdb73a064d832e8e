"""JSON Lines and JSON arrays, a row at a time. The content tells which it is, as names often do not."""

import json
import re
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from nemo_lite.data.rows.reading import Reading, Records
from nemo_lite.data.rows.values import DECODER, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadValue, show
from nemo_lite.support.errors import NemoLiteError

CHUNK_CHARACTERS = 1 << 18
# Files that were joined with `cat` have byte-order marks between their rows.
_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(path: Path, name: str, reading: Reading) -> Records:
    reading.is_json = True
    with reading.open_text(path, name) as file:
        scanner = _Scanner(file, name)
        scanner.peek()
        if "\0" in scanner.text[:4]:
            raise reading.undecodable(name, "it holds NUL characters")
        if scanner.peek() == "[":
            yield from _array(scanner)
            return
        records = _objects(scanner)
        first = list(islice(records, 2))
        if len(first) == 1 and (key := _wrapping_key(first[0][1], reading)):
            reading.notes.append(f"{name}: the rows are read from the list {show(key)}.")
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(first[0][1][key], 1))
        else:
            yield from chain(first, records)


def _objects(scanner: "_Scanner") -> Records:
    while scanner.peek():
        place = f"{scanner.name}, line {scanner.line}"
        yield place, scanner.row(place)


def _array(scanner: "_Scanner") -> Records:
    scanner.skip()
    number = 0
    while scanner.peek() not in ("]", ""):
        number += 1
        place = f"{scanner.name}, row {number} (line {scanner.line})"
        yield place, scanner.row(place)
        if scanner.peek() == ",":
            scanner.skip()
        elif scanner.peek() not in ("]", ""):
            raise NemoLiteError(f"{place}: not valid JSON (a comma or ] must follow the row).")
    if not scanner.peek():
        raise NemoLiteError(f"{scanner.name}, line {scanner.line}: the file ends before its closing ].")
    scanner.skip()
    if scanner.peek():
        raise NemoLiteError(f"{scanner.name}, line {scanner.line}: there is more after the closing ].")


def _wrapping_key(record: dict[str, Any], reading: Reading) -> str | None:
    """The key of the rows in a file such as {"version": 1, "data": [...]}."""
    lists = [key for key, value in record.items() if isinstance(value, list) and value]
    if len(lists) != 1 or any(map(reading.columns.knows, record)):
        return None
    are_rows = all(isinstance(row, dict) and any(map(reading.columns.knows, row)) for row in record[lists[0]])
    return lists[0] if are_rows else None


class _Scanner:
    """A window on the file, so that an array of any length takes the memory of one row."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self.text, self.position)
            assert space
            self._move_to(space.end())
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def skip(self) -> None:
        self.position += 1

    def row(self, place: str) -> dict[str, Any]:
        if self.peek() != "{":
            found = self.text[self.position : self.position + 80].partition("\n")[0]
            raise NemoLiteError(f"{place}: a row must be a JSON object, {{...}}, but this is {show(found)}.")
        try:
            return self._decode()
        except RecursionError:
            raise NemoLiteError(f"{place}: {TOO_DEEP}.") from None
        except (BadValue, ValueError) as error:
            if isinstance(error, UnicodeError):
                raise
            raise NemoLiteError(f"{place}: {error}.") from None

    def _decode(self) -> dict[str, Any]:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend a fault with a line end behind it.
                may_be_cut = self.text.find("\n", error.pos) < 0
                if may_be_cut and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    if error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16:
                        raise BadValue(TOO_LONG) from None
                elif may_be_cut and self._read_more():
                    continue
                raise BadValue(self._describe(error)) from None
            self._move_to(end)
            return value

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self.line + self.text.count("\n", self.position, error.pos)
        before = self.text[max(self.position, error.pos - 30) : error.pos]
        where = f" on line {line}" if line != self.line else ""
        return f"not valid JSON ({error.msg.removesuffix(' at')}{where}, after {show(before)})"

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at a long row linear in its length.
        more = self.file.read(max(CHUNK_CHARACTERS, len(self.text) - self.position))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
