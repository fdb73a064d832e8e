"""Atomic writes. Files and folders start as hidden drafts, so a kill never leaves half of one."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.lock import locked


def write_text(path: Path, text: str) -> None:
    write_lines(path, [text])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    # A model may write half of a surrogate pair, which then becomes the escape that JSON has for it.
    with whole_file(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(lines)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    draft = draft_of(path)
    yield draft
    _sync(draft)
    draft.replace(path)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def check_replaceable(folder: Path, kind: str, is_of_kind: bool) -> None:
    """Publishing a folder removes what had its name, so that must be empty or of the same kind."""
    if folder.is_file() or (not is_of_kind and any(folder.glob("*"))):
        raise NemoLiteError(f"{folder} exists and is not {kind}, so it is not replaced.")


def start_draft(folder: Path) -> Path:
    discard_draft(folder)
    draft_of(folder).mkdir(parents=True)
    return draft_of(folder)


def discard_draft(folder: Path) -> None:
    shutil.rmtree(draft_of(folder), ignore_errors=True)


def discard_leftovers(parent: Path) -> None:
    """Remove the half-written and half-removed folders of a killed process."""
    for path in [*parent.glob(".*.partial"), *parent.glob(".*.replaced")]:
        shutil.rmtree(path, ignore_errors=True)


def publish_draft(folder: Path) -> None:
    draft, replaced = draft_of(folder), folder.with_name(f".{folder.name}.replaced")
    for path in [*draft.rglob("*"), draft]:
        _sync(path)
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    draft.rename(folder)
    _sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A second writer of the same folder is refused, as the two would share one draft."""
    with locked(folder.with_name(f".{folder.name}.lock"), str(folder)):
        try:
            yield start_draft(folder)
            publish_draft(folder)
        finally:
            discard_draft(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(folder: Path) -> None:
    """The folder is renamed first, so that a kill never leaves half of it under its name."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        discard_draft(folder)
        folder.rename(draft_of(folder))
        discard_draft(folder)
