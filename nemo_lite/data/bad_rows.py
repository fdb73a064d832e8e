"""`data.bad_rows`: one report of all rows that cannot be used, each with its cause."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from nemo_lite.config.schema import Settings
from nemo_lite.support import files
from nemo_lite.support.cache import cached
from nemo_lite.support.errors import NemoLiteError

_FILE = "bad_rows.jsonl"
_CAUSES_SHOWN, _PLACES_SHOWN = 8, 3


@dataclass(frozen=True)
class BadRow:
    key: str  # Such as data.train.
    row: int  # Its number among that key's rows, from 0.
    place: str
    cause: str

    @property
    def reason(self) -> str:
        return f"left out as a bad row: {self.cause}"


def check_bad_rows(bad: Sequence[BadRow], settings: Settings) -> list[str]:
    """Refuse them, or with `data.bad_rows=skip` return the warning."""
    if bad and settings.data.bad_rows == "error":
        raise NemoLiteError(describe(bad, settings))
    return [describe(bad, settings)] if bad else []


def describe(bad: Sequence[BadRow], settings: Settings) -> str:
    places: dict[str, list[str]] = {}
    for each in bad:
        places.setdefault(each.cause, []).append(each.place)
    lines = []
    for cause, theirs in list(places.items())[:_CAUSES_SHOWN]:
        more = f"; and {len(theirs) - _PLACES_SHOWN:,} more" if len(theirs) > _PLACES_SHOWN else ""
        also = f" So too: {'; '.join(theirs[1:_PLACES_SHOWN])}{more}." if len(theirs) > 1 else ""
        lines.append(f"{theirs[0]}: {cause}.{also}")
    count = f"{len(bad):,} bad row{'s' * (len(bad) > 1)}"
    if settings.data.bad_rows == "skip":
        head = f"{count} {'are' if len(bad) > 1 else 'is'} left out."
    else:
        head = f"The data has {count}, which data.bad_rows=skip would leave out."
    tail = listing(bad, settings)
    return " ".join([*lines, head, tail]) if len(lines) == 1 else "\n  ".join([head, *lines, tail])


def listing(bad: Sequence[BadRow], settings: Settings) -> str:
    """The file lies in the cache, as a run that is refused makes no folder."""
    lines = [json.dumps(asdict(each)) + "\n" for each in bad]

    def write(folder: Path) -> None:
        files.write_lines(folder / _FILE, lines)

    return f"The full list is in {cached(settings.cache_path / 'bad_rows', lines, write).folder / _FILE}"
