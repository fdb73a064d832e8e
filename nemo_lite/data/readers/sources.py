"""Find the files and data sets that `data.train`, `data.val` and `data.test` name."""

import glob
import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from nemo_lite.data.readers.arrow_files import parquet_parts, read_parquet_folder, read_saved
from nemo_lite.data.readers.formats import READERS, Reader, reader_for, suffix_of
from nemo_lite.data.readers.hub import HUB_NAME, HubSplit
from nemo_lite.data.readers.reading import Reading, Records, choose_split
from nemo_lite.data.readers.xlsx_files import read_xlsx
from nemo_lite.support.cache import file_hash, hash_of
from nemo_lite.support.errors import NemoLiteError

_SPLITS_FILE, _STATE_FILE = "dataset_dict.json", "state.json"
_UNREAD_SUFFIXES = {".xls", ".zip", ".gz", ".xz"}
_SLICE = re.compile(r"(.+:[\w.-]+)\[\s*(-?\d[\d_]*%?)?\s*:\s*(-?\d[\d_]*%?)?\s*\]")


@dataclass
class LocalPart:
    """A file, or a folder whose files are read as one."""

    key: str
    name: str  # As the user wrote it.
    path: Path
    reader: Reader
    files: list[Path]
    _versions: list[tuple[int, ...]] = field(default_factory=list)

    @cached_property
    def stamp(self) -> str:
        """A hash that changes with the content, and not when the source is only moved or touched."""
        try:
            self._versions = self._current_versions()
            # A name within a folder counts, because it can hold the value of a column.
            names = [suffix_of(self.path.name)] + [str(file.relative_to(self.path)) for file in self.files]
            return hash_of([names, *map(file_hash, self.files)])
        except OSError as error:
            raise NemoLiteError(f"{self.key}: {self.name} cannot be read ({error.strerror}).") from None

    def records(self, reading: Reading) -> Records:
        return self.reader(self.path, self.name, reading)

    def check_unchanged(self) -> None:
        """A second hash would miss a file that was emptied and then saved with the same content."""
        if not all(file.exists() for file in self.files) or self._current_versions() != self._versions:
            raise NemoLiteError(
                f"{self.key}: {self.name} changed while it was read. Start again when it is fully saved."
            )

    def _current_versions(self) -> list[tuple[int, ...]]:
        statuses = map(os.stat, self.files)
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]


type Part = LocalPart | HubSplit


@dataclass(frozen=True)
class Source:
    """One name in the list of a data key. A glob has several parts, and anything else has one."""

    key: str
    name: str
    parts: list[Part]
    bounds: tuple[str | None, str | None] = (None, None)  # The ends of a slice such as train[10%:500].

    @property
    def stamp(self) -> list[tuple[str, str]]:
        return [(part.name, part.stamp) for part in self.parts]

    def rows_needed(self, cap: int | None) -> int | None:
        """How many rows must be read. None means all, as when a slice depends on their number."""
        start, stop = self.bounds
        if not all(bound.isdigit() for bound in self.bounds if bound):
            return None
        limits = [int(stop)] if stop else []
        return min([*limits, int(start or 0) + cap] if cap else limits, default=None)

    def select(self, count: int) -> range:
        """The slice of `count` rows. A percentage is rounded to the nearest row, as in `datasets`."""
        start, stop = (
            None if bound is None else round(int(bound[:-1]) * count / 100) if "%" in bound else int(bound)
            for bound in self.bounds
        )
        return range(count)[start:stop]


def find_sources(key: str, names: list[str]) -> list[Source]:
    if not names or not all(names):
        raise NemoLiteError(f"{key} is empty. Name a file, a glob or a data set.")
    sources = []
    for name in names:
        sliced = None if os.path.exists(name) else _SLICE.fullmatch(name)
        whole, start, stop = sliced.groups() if sliced else (name, None, None)
        sources.append(Source(key, name, _find(key, whole), (start, stop)))
    return sources


def _find(key: str, name: str) -> list[Part]:
    expanded = os.path.expanduser(name)
    if os.path.exists(expanded):
        return [_local(key, name)]
    whole, _, split = name.rpartition(":")
    path = Path(os.path.expanduser(whole))
    if whole and ((path / _SPLITS_FILE).is_file() or (suffix_of(whole) == ".xlsx" and path.is_file())):
        return [_local(key, whole, split)]
    if "://" in name:
        raise NemoLiteError(
            f"{key}: {name} is a URL. Download the file, or name a hub data set as OWNER/NAME."
        )
    is_file_name = not {suffix_of(name), suffix_of(whole)}.isdisjoint(READERS.keys() | _UNREAD_SUFFIXES)
    if not is_file_name and (match := HUB_NAME.fullmatch(name)):
        return [HubSplit.open(key, match)]
    if re.search(r"\[[-\d%]*:[-\d%:]*\]$", name):
        raise NemoLiteError(
            f"{key}: {name} has a slice, which must follow a split, as in OWNER/NAME:train[:1000]. "
            "For a file's first rows, set data.max_rows."
        )
    if glob.escape(name) != name:
        if matches := sorted(glob.glob(expanded, recursive=True)):
            return [_local(key, match) for match in matches]
        raise NemoLiteError(f"{key}: no file matches {name}.")
    where = "" if os.path.isabs(expanded) else f" in {Path.cwd()}"
    hint = "" if is_file_name else " A hub data set is named OWNER/NAME or OWNER/NAME:CONFIG:SPLIT."
    raise NemoLiteError(f"{key}: {name} does not exist{where}.{hint}")


def _local(key: str, name: str, split: str | None = None) -> LocalPart:
    path = Path(os.path.expanduser(name))
    if not path.is_dir():
        if split:
            return LocalPart(key, f"{name}:{split}", path, partial(read_xlsx, sheet_name=split), [path])
        return LocalPart(key, name, path, reader_for(key, name), [path])
    if (path / _SPLITS_FILE).is_file():
        try:
            splits = json.loads((path / _SPLITS_FILE).read_bytes())["splits"]
        except (OSError, ValueError, KeyError, TypeError):
            raise NemoLiteError(f"{key}: {path / _SPLITS_FILE} does not list the splits.") from None
        split = choose_split(key, name, split, splits)
        name, path = f"{name}:{split}", path / split
    if split or (path / _STATE_FILE).is_file():
        # `datasets` leaves cache-*.arrow files beside the data when it is mapped or shuffled.
        files = sorted(file for file in path.glob("*.arrow") if not file.name.startswith("cache-"))
        return LocalPart(key, name, path, read_saved, files)
    if files := parquet_parts(path):
        return LocalPart(key, name, path, read_parquet_folder, files)
    # Reading all of a folder would mix its training and test files.
    raise NemoLiteError(
        f"{key}: {name} is a folder, but no saved data set and not the Parquet parts of one table. "
        f"Name its files, as in {path / '*.jsonl'}."
    )
