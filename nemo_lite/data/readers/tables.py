"""What CSV files and spreadsheets share: a header somewhere near the top, and rows of cells below it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from nemo_lite.data.readers.reading import Reading, Records
from nemo_lite.data.values import listed, show
from nemo_lite.support.errors import NemoLiteError

HEADER_WITHIN_LINES = 30
QUOTING = 'A cell that holds the delimiter, a line break or a quote goes in quotes, with "" for a quote'


@dataclass
class Header:
    line: int
    cells: list[str]
    delimiter: str = ""
    title: str = ""  # The text above the header.


def find_header(lines: list[list[Header]], reading: Reading) -> Header | None:
    """The first line that names a column we know. Each line is given once for each possible delimiter."""

    def known(header: Header) -> int:
        return sum(map(reading.is_known, header.cells))

    def filled(header: Header) -> int:
        return sum(map(bool, header.cells))

    above: list[Header] = []
    for splits in lines:
        header = max(splits, key=lambda split: (known(split), filled(split)))
        header.title = ", ".join(cell for line in above for cell in line.cells if cell)
        # A line with one known word is a row, not the header, if a line above it has as many cells.
        # The word is then a value, such as the label "text".
        is_widest = all(filled(earlier) < max(2, filled(header)) for earlier in above)
        if known(header) > 1 or (known(header) and is_widest):
            return header
        if all(map(filled, splits)):
            above.append(header)
    # No column is known. The likeliest header is returned, so that the error can list its columns.
    return next((header for header in above if filled(header) > 1), above[0] if above else None)


def table_records(
    rows: Iterable[tuple[int, list[str] | str]], header: Header, name: str, unit: str, reading: Reading
) -> Records:
    """`rows` are the numbered rows below the header. Messages call them by `unit`: "line" or "row"."""
    names = _column_names(header, f"{name}, {unit} {header.line}")
    if header.title:
        reading.notes.append(f"{name}: the header is on {unit} {header.line}; skipped {show(header.title)}.")
    repeated_headers, last_place, last_cell = [], "", ""
    for line, cells in rows:
        place = f"{name}, {unit} {line}"
        if isinstance(cells, str):  # It says why the row cannot be read.
            yield place, cells
            continue
        stripped = [cell.strip() for cell in cells]
        is_empty_text = header.delimiter and cells == [""] and len(names) == 1  # A CSV file writes it as "".
        if not any(stripped) and not is_empty_text:
            continue
        # In a single column, the column's name may well be a row's text.
        if stripped == header.cells and len(names) > 1:
            repeated_headers.append(line)
        elif len(cells) < len(names) or any(stripped[len(names) :]):
            widths = f"the header on {unit} {header.line} has {len(names)} columns ({listed(names)})"
            advice = QUOTING if header.delimiter else "Give each filled column a name"
            yield place, f"{widths}, but this row has {len(cells)}: {show(cells)}. {advice}"
        else:
            last_place, last_cell = place, next(filter(None, stripped), "")
            yield place, dict(zip(names, cells, strict=False))
    if last_cell.casefold().rstrip(":") in ("total", "grand total", "sum"):
        reading.notes.append(f"{last_place} is read as a row. If it holds totals, delete it.")
    if repeated_headers:
        reading.notes.append(f"{name}: skipped repeats of the header, first on {unit} {repeated_headers[0]}.")


def _column_names(header: Header, place: str) -> list[str]:
    cells = list(header.cells)
    while cells and not cells[-1]:
        cells.pop()
    names = [cell or f"column {number}" for number, cell in enumerate(cells, 1)]
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise NemoLiteError(f"{place}: the header has {listed(repeated)} more than once.")
    return names
