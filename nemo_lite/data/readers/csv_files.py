"""CSV and TSV files. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nemo_lite.data.readers.reading import Reading, Records
from nemo_lite.data.values import MAX_ROW_CHARACTERS, TOO_LONG, listed, show
from nemo_lite.support.errors import NemoLiteError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 30
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_QUOTING = 'A cell that holds the delimiter, a line break or a quote goes in quotes, with "" for a quote.'


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]
    is_spaced: bool  # In "text, label" the space belongs to the delimiter.


def read_csv(path: Path, name: str, reading: Reading, delimiters: str = DELIMITERS) -> Records:
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        top = [line[:MAX_ROW_CHARACTERS] for line in islice(reading.lines(path, name), HEADER_WITHIN_LINES)]
        if (header := _find_header(top, delimiters, reading.is_known)) is None:
            return
        reading.delimiter = header.delimiter
        if title := "".join(top[: header.line - 1]).strip(header.delimiter + " \n"):
            reading.notes.append(f"{name}: the header is on line {header.line}; skipped {show(title)}.")
        is_literal = _quotes_are_text(_lines_below(header, path, name, reading), header)
        yield from _rows(_lines_below(header, path, name, reading), name, header, is_literal, reading)
    finally:
        csv.field_size_limit(previous_limit)


def read_tsv(path: Path, name: str, reading: Reading) -> Records:
    return read_csv(path, name, reading, "\t,;|")


def _lines_below(header: _Header, path: Path, name: str, reading: Reading) -> Iterator[str]:
    for number, line in islice(enumerate(reading.lines(path, name), 1), header.line, None):
        if len(line) > MAX_ROW_CHARACTERS:
            raise NemoLiteError(f"{name}, line {number}: {TOO_LONG}.")
        yield line


def _find_header(lines: list[str], delimiters: str, is_known: Callable[[str], bool]) -> _Header | None:
    """The first line that names a column we know, split by the delimiter that gives the most of them."""

    def known(header: _Header) -> int:
        return sum(map(is_known, header.cells))

    def filled(header: _Header) -> int:
        return sum(map(bool, header.cells))

    above: list[_Header] = []
    for number, line in enumerate(lines, 1):
        header = max((_split(number, line, each) for each in delimiters), key=lambda h: (known(h), filled(h)))
        # A line with one known word is a row, not the header, if a line above it has as many cells.
        # The word is then a value, such as the label "text".
        if known(header) > 1 or (known(header) and all(filled(h) < max(2, filled(header)) for h in above)):
            return header
        if line.strip(delimiters + " \n"):
            above.append(header)
    # No column is known. The likeliest header is returned, so that the error can list its columns.
    return next((header for header in above if filled(header) > 1), above[0] if above else None)


def _split(number: int, line: str, delimiter: str) -> _Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    is_spaced = 0 < line.count(delimiter) == line.count(delimiter + " ")
    return _Header(number, delimiter, [cell.strip() for cell in cells], is_spaced)


def _quotes_are_text(lines: Iterator[str], header: _Header) -> bool:
    """Many TSV files quote nothing. Read as quoting, their quotes would swallow whole rows."""
    if header.delimiter != "\t":
        return False
    has_stray_quote = False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\n").split("\t")
        if len(cells) != len(header.cells):
            return False
        has_stray_quote |= any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    # In a single column, every line of a quoted cell has the right width too.
    return has_stray_quote and len(header.cells) > 1


def _column_names(header: _Header, name: str) -> list[str]:
    cells = list(header.cells)
    while cells and not cells[-1]:
        cells.pop()
    names = [cell or f"column {number}" for number, cell in enumerate(cells, 1)]
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise NemoLiteError(f"{name}, line {header.line}: the header has {listed(repeated)} more than once.")
    return names


def _rows(lines: Iterator[str], name: str, header: _Header, is_literal: bool, reading: Reading) -> Records:
    names = _column_names(header, name)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    repeated_headers, last_line, last_cell = [], 0, ""
    while True:
        line = header.line + reader.line_num + 1
        place = f"{name}, line {line}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = TOO_LONG if "field limit" in str(error) else "a quote is not closed where the cell ends"
            raise NemoLiteError(f"{place}: {cause}. {_QUOTING}") from None
        if cells is None:
            break
        stripped = [cell.strip() for cell in cells]
        is_empty_text = cells == [""] and len(names) == 1  # written as "", unlike a blank line
        if not any(stripped) and not is_empty_text:
            continue
        # In a single column, the column's name may well be a row's text.
        if stripped == header.cells and len(names) > 1:
            repeated_headers.append(line)
        elif len(cells) < len(names) or any(stripped[len(names) :]):
            raise NemoLiteError(
                f"{place}: the header on line {header.line} has {len(names)} columns ({listed(names)}), "
                f"but this row has {len(cells)}: {show(cells)}. {_QUOTING}"
            )
        else:
            last_line, last_cell = line, stripped[0]
            yield place, dict(zip(names, cells, strict=False))
    if last_cell.casefold().rstrip(":") in ("total", "grand total", "sum"):
        reading.notes.append(f"{name}, line {last_line} is read as a row. If it holds totals, delete it.")
    if repeated_headers:
        reading.notes.append(f"{name}: skipped repeats of the header, first on line {repeated_headers[0]}.")
