"""What a run tells its user. Only the first rank prints, and text is never read as markup."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

SECONDS_BETWEEN_LINES = 10  # For progress in a log, where there is no terminal to redraw.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_first_rank() -> bool:
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK")
    return int(rank or 0) == 0


def printable(text: str) -> str:
    """Spell out control characters, which could steer the terminal, and those that it cannot encode."""
    text = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
    return text.encode(out.encoding, "backslashreplace").decode(out.encoding)


def info(message: str) -> None:
    if is_first_rank():
        out.print(printable(message))


def warn(message: str) -> None:
    if is_first_rank():
        err.print(f"Warning: {printable(message)}", style="yellow")


def error(message: str) -> None:
    err.print(f"Error: {printable(message)}", style="red")


def track[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    if is_first_rank() and out.is_terminal:
        return progress.track(items, description, total, console=out, transient=True)
    info(f"{description}: {total} step(s).")
    return _tracked_in_lines(items, total, description)


def _tracked_in_lines[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    printed = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - printed >= SECONDS_BETWEEN_LINES:
            info(f"{description}: {done}/{total}")
            printed = time.monotonic()
        yield item


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table gets its full width, even in a narrow terminal, as a path that is cut short is of no use."""
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(printable(heading)))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    grid.width = out.measure(grid, options=out.options.update_width(10_000)).maximum
    out.print()
    out.print(grid, crop=False)


def describe(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
