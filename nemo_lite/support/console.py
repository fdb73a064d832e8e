"""What a run tells its user. Only the first rank prints, and text is never read as markup."""

import os
import re
from collections.abc import Iterable

from rich import progress
from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_first_rank() -> bool:
    return (
        int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK") or 0)
        == 0
    )


def printable(text: str) -> str:
    """Spell out control characters, so that a row's text cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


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
    return items


def describe(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
