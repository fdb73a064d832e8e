"""Excel workbooks. A sheet's cells become text, and are then read like those of a CSV file."""

import datetime
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from nemo_lite.data.readers.reading import Reading, Records
from nemo_lite.data.readers.tables import HEADER_WITHIN_LINES, Header, find_header, table_records
from nemo_lite.data.values import listed
from nemo_lite.support.errors import NemoLiteError


def read_xlsx(path: Path, name: str, reading: Reading, sheet_name: str | None = None) -> Records:
    from openpyxl import load_workbook

    reading.delimiter = ","
    warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles and charts that it skips.
    try:
        # A workbook is opened either with the values of its formulas or with their text, and both are needed.
        with (
            path.open("rb") as file,
            closing(load_workbook(file, read_only=True, data_only=True)) as values,
            closing(load_workbook(file, read_only=True)) as formulas,
        ):
            sheets = {sheet.title: (sheet, formulas[sheet.title]) for sheet in values.worksheets}
            headers = {title: _header(sheet, reading) for title, (sheet, _) in sheets.items()}
            title = _choose_sheet(headers, sheet_name, name, reading)
            if header := headers[title]:
                rows = _rows(*sheets[title], header, reading)
                yield from table_records(rows, header, name, "row", reading)
    except (BadZipFile, KeyError, ValueError, SyntaxError, EOFError) as error:
        raise NemoLiteError(
            f"{name} is no Excel workbook that can be read ({error}). Save it as .xlsx, with no password."
        ) from None


def _header(sheet: Any, reading: Reading) -> Header | None:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would hide rows.
    top = enumerate(islice(sheet.values, HEADER_WITHIN_LINES), 1)
    lines = [[Header(line, [_text(value).strip() for value in row])] for line, row in top]
    return find_header(lines, reading)


def _choose_sheet(headers: dict[str, Header | None], wanted: str | None, name: str, reading: Reading) -> str:
    if wanted is not None:
        if wanted not in headers:
            raise NemoLiteError(f"{name}: there is no such sheet. The workbook has {listed(headers)}.")
        return wanted
    filled = {title: header for title, header in headers.items() if header}
    with_rows = [title for title, header in filled.items() if any(map(reading.is_known, header.cells))]
    if len(with_rows) > 1:
        raise NemoLiteError(
            f"{name} has rows on the sheets {listed(with_rows)}. Name one as {name}:{with_rows[0]}."
        )
    title = next(iter(with_rows or filled or headers))
    if others := [other for other in filled if other != title]:
        reading.notes.append(f"{name}: the sheet {title!r} is read, and not {listed(others)}.")
    return title


def _rows(
    values: Any, formulas: Any, header: Header, reading: Reading
) -> Iterator[tuple[int, list[str] | str]]:
    formulas.reset_dimensions()
    read = [index for index, column in enumerate(header.cells) if reading.is_known(column)]
    named = {index for index, column in enumerate(header.cells) if column}
    spans_from = _merged_ranges(values)
    spans: list[tuple[Any, str]] = []  # The merged ranges in this row, each with its first cell's text.
    numbered = enumerate(zip(values.rows, formulas.rows, strict=True), 1)
    for line, (row, written) in islice(numbered, header.line, None):
        faults = (_fault(row[index], written[index]) for index in read if index < len(row))
        cells = [_text(cell.value) for cell in row]
        cells += [""] * (len(header.cells) - len(cells))
        spans = [(span, text) for span, text in spans if span.max_row >= line]
        spans += [(span, cells[span.min_col - 1]) for span in spans_from[line] if span.min_col <= len(cells)]
        for span, text in spans:
            for index in named.intersection(range(span.min_col - 1, span.max_col)):
                cells[index] = text
        yield line, next(filter(None, faults), cells)


def _fault(cell: Any, written: Any) -> str | None:
    if cell.data_type == "e":
        return f"cell {cell.coordinate} holds the error {cell.value}"
    if written.data_type == "f" and cell.value is None and cell.data_type == "n":
        return (
            f"cell {cell.coordinate} holds a formula that was never computed. "
            "Open the workbook in a spreadsheet program, and save it"
        )
    return None


def _merged_ranges(sheet: Any) -> defaultdict[int, list[Any]]:
    """The merged ranges, by their first row. openpyxl does not list them for a read-only sheet."""
    from openpyxl.worksheet.cell_range import CellRange
    from openpyxl.xml.functions import iterparse

    found = defaultdict(list)
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                span = CellRange(element.get("ref"))
                found[span.min_row].append(span)
            element.clear()
    return found


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")  # Excel escapes a carriage return.
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows 15 digits, and knows no difference between 3 and 3.0.
    return "" if value is None else str(value)
