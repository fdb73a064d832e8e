"""Results that are computed once and kept under `cache_dir`: one folder for each distinct input.

An entry is built in a draft folder of its own and renamed into place, so builders cannot harm each other.
It records a hash of each of its files, and is checked against them whenever it is read.
"""

import fcntl
import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_SUMMARY, _HASHES = "summary.json", "hashes.json"
_ABANDONED_AFTER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Entry:
    folder: Path
    summary: Any  # What `build` returned, after a round trip through JSON.


def cached(parent: Path, identity: Any, build: Callable[[Path], Any]) -> Entry:
    """The entry for `identity`, which is any JSON value. If there is none, `build` fills an empty folder."""
    folder = parent.resolve() / hash_of(identity)
    if not _is_whole(folder):
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("a") as lock:
                # The lock only saves repeated work, so a file system that has no locks goes without it.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(folder):
                    _build(folder, build)
        except OSError as error:
            raise NemoLiteError(f"cache_dir: cannot write to {parent} ({error}).") from None
    return _entry(folder)


def entries(parent: Path) -> list[Entry]:
    """All entries in `parent`. A damaged one is removed, with a warning."""
    folders = sorted(parent.glob("[0-9a-f]" * 32))
    return [_entry(folder) for folder in folders if not _remove_if_damaged(folder)]


def hash_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _entry(folder: Path) -> Entry:
    return Entry(folder, json.loads((folder / _SUMMARY).read_bytes()))


def _hashes(folder: Path) -> dict[str, str]:
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != _HASHES]
    return {str(path.relative_to(folder)): file_hash(path) for path in paths}


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / _HASHES).read_bytes()) == _hashes(folder)
    except (OSError, ValueError):
        return False


def _remove_if_damaged(folder: Path) -> bool:
    if is_damaged := folder.exists() and not _is_whole(folder):
        console.warn(f"The cache entry {folder} is damaged, so it is computed again.")
        shutil.rmtree(folder, ignore_errors=True)
    return is_damaged


def _build(folder: Path, build: Callable[[Path], Any]) -> None:
    _remove_if_damaged(folder)
    # A recent draft may be the work of another node, whose locks this node cannot see.
    for old in folder.parent.glob("*.partial"):
        with suppress(OSError):
            last_write = max(path.stat().st_mtime for path in [old, *old.rglob("*")])
            if time.time() - last_write > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(old)
    draft = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    draft.mkdir()
    try:
        (draft / _SUMMARY).write_text(json.dumps(build(draft)))
        (draft / _HASHES).write_text(json.dumps(_hashes(draft)))
        draft.rename(folder)
    except OSError:
        if not _is_whole(folder):  # Otherwise another node finished first, and its entry serves.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
