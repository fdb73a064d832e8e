"""Find the files and data sets that `data.train`, `data.val` and `data.test` name."""

import glob
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nemo_lite.data.readers.arrow_files import read_saved
from nemo_lite.data.readers.formats import READERS, Reader, reader_for, suffix_of
from nemo_lite.data.readers.hub import HUB_NAME, HubSource
from nemo_lite.data.readers.reading import Reading, Records, choose_split
from nemo_lite.support.cache import file_hash
from nemo_lite.support.errors import NemoLiteError

_SPLITS_FILE, _STATE_FILE = "dataset_dict.json", "state.json"
_UNREAD_SUFFIXES = {".txt", ".xlsx", ".xls", ".zip", ".gz", ".xz"}


@dataclass(frozen=True)
class LocalSource:
    key: str
    name: str  # as the user wrote it
    path: Path
    reader: Reader

    @cached_property
    def stamp(self) -> str:
        """Changes with the content, and not when a file is only moved or touched."""
        files = [self.path]
        if self.path.is_dir():
            # `datasets` leaves cache-*.arrow files beside the data when it is mapped or shuffled.
            files = sorted(file for file in self.path.glob("*.arrow") if not file.name.startswith("cache-"))
        try:
            return " ".join(suffix_of(file.name) + file_hash(file) for file in files)
        except OSError as error:
            raise NemoLiteError(f"{self.key}: {self.name} cannot be read ({error.strerror}).") from None

    def records(self, reading: Reading) -> Records:
        return self.reader(self.path, self.name, reading)


type Source = LocalSource | HubSource


def find_sources(key: str, names: list[str]) -> list[Source]:
    if not names or not all(names):
        raise NemoLiteError(f"{key} is empty. Name a file, a glob or a data set.")
    return [source for name in names for source in _find(key, name)]


def _find(key: str, name: str) -> list[Source]:
    expanded = os.path.expanduser(name)
    if os.path.exists(expanded):
        return [_local(key, name)]
    folder, _, split = name.rpartition(":")
    if folder and os.path.isfile(os.path.join(os.path.expanduser(folder), _SPLITS_FILE)):
        return [_local(key, folder, split)]
    if "://" in name:
        raise NemoLiteError(
            f"{key}: {name} is a URL. Download the file, or name a hub data set as OWNER/NAME."
        )
    is_file_name = suffix_of(name) in READERS.keys() | _UNREAD_SUFFIXES
    if not is_file_name and (match := HUB_NAME.fullmatch(name)):
        return [HubSource.open(key, match)]
    if glob.escape(name) != name:
        if matches := sorted(glob.glob(expanded, recursive=True)):
            return [_local(key, match) for match in matches]
        raise NemoLiteError(f"{key}: no file matches {name}.")
    where = "" if os.path.isabs(expanded) else f" in {Path.cwd()}"
    hint = "" if is_file_name else " A hub data set is named OWNER/NAME or OWNER/NAME:CONFIG:SPLIT."
    raise NemoLiteError(f"{key}: {name} does not exist{where}.{hint}")


def _local(key: str, name: str, split: str | None = None) -> LocalSource:
    path = Path(os.path.expanduser(name))
    if not path.is_dir():
        return LocalSource(key, name, path, reader_for(key, name))
    if (path / _SPLITS_FILE).is_file():
        try:
            splits = json.loads((path / _SPLITS_FILE).read_bytes())["splits"]
        except (OSError, ValueError, KeyError, TypeError):
            raise NemoLiteError(f"{key}: {path / _SPLITS_FILE} does not list the splits.") from None
        split = choose_split(key, name, split, splits)
        return LocalSource(key, f"{name}:{split}", path / split, read_saved)
    if (path / _STATE_FILE).is_file():
        return LocalSource(key, name, path, read_saved)
    # Reading all of a folder would mix its training and test files.
    raise NemoLiteError(
        f"{key}: {name} is a folder, but no saved data set. Name its files, as in {path / '*.jsonl'}."
    )
