"""CSV and TSV files. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_lite.data.readers.reading import Reading, Records
from nemo_lite.data.readers.tables import HEADER_WITHIN_LINES, QUOTING, Header, find_header, table_records
from nemo_lite.support.errors import NemoLiteError

_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


def read_csv(path: Path, name: str, reading: Reading, delimiters: str = ",;\t|") -> Records:
    previous_limit = csv.field_size_limit(reading.max_characters)
    try:
        top = list(islice(_lines(path, name, reading), HEADER_WITHIN_LINES))
        splits = [[_split(number, line, each) for each in delimiters] for number, line in enumerate(top, 1)]
        if (header := find_header(splits, reading)) is None:
            return
        reading.delimiter, line = header.delimiter, top[header.line - 1]
        is_literal = _quotes_are_text(islice(_lines(path, name, reading), header.line, None), header)
        dialect = {
            "delimiter": header.delimiter,
            "quoting": csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
            # After a header such as "text, label", the space belongs to the delimiter.
            "skipinitialspace": 0 < line.count(header.delimiter) == line.count(header.delimiter + " "),
        }
        rows = _rows(islice(_lines(path, name, reading), header.line, None), dialect, header, name, reading)
        yield from table_records(rows, header, name, "line", reading)
    finally:
        csv.field_size_limit(previous_limit)


def _lines(path: Path, name: str, reading: Reading) -> Iterator[str]:
    for number, line in enumerate(reading.lines(path, name), 1):
        reading.check_length(len(line), f"{name}, line {number}")
        yield line


def _split(number: int, line: str, delimiter: str) -> Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return Header(number, [cell.strip() for cell in cells], delimiter)


def _quotes_are_text(lines: Iterator[str], header: Header) -> bool:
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


def _rows(
    lines: Iterator[str], dialect: dict[str, Any], header: Header, name: str, reading: Reading
) -> Iterator[tuple[int, list[str] | str]]:
    last = ""
    reader = csv.reader((last := text for text in lines), strict=True, **dialect)
    while True:
        line = header.line + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
            yield line, cells
        except csv.Error as error:
            if "field limit" in str(error):
                raise NemoLiteError(f"{name}, line {line}: {reading.too_long}. {QUOTING}.") from None
            # Where quotes are left open, pieces of this row would be taken for the next rows.
            if header.line + reader.line_num > line or last.count('"') % 2:
                raise NemoLiteError(
                    f"{name}, line {line}: a quote is not closed where the cell ends, so the rows after it "
                    f"cannot be told apart. {QUOTING}."
                ) from None
            yield line, f"a quote is not closed where the cell ends. {QUOTING}"
