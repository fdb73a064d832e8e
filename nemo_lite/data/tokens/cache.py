"""Tokenize once: a folder for each distinct input, built under a lock and renamed into place."""

import datetime
import json
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import TOKENIZER_CONFIG
from nemo_lite.support.errors import NemoLiteError

_SUMMARY, _SIZES = "summary.json", "sizes.json"
_DATA_PACKAGE = Path(__file__).parents[1]
_CODE = ["example.py", "prepare.py", "store.py", "tokens/*.py", "rows/*.py"]


def tokenizer_stamp(source: ModelSource, chat_template: str | None, date: datetime.date) -> str:
    """The identity of all that turns text into ids, this code included. It loads no tokenizer."""
    digest = xxhash.xxh3_128(repr((chat_template, version("transformers"), version("tokenizers"))).encode())
    uses_date = "strftime_now" in (chat_template or "")
    code = [
        (path.name, path.read_bytes()) for pattern in _CODE for path in sorted(_DATA_PACKAGE.glob(pattern))
    ]
    for name, content in [*source.side_files.items(), *code]:
        digest.update(f"{name} {len(content)}".encode())
        digest.update(content)
        if chat_template is None and name.endswith((".jinja", TOKENIZER_CONFIG)):
            uses_date |= b"strftime_now" in content
    return digest.hexdigest() + (date.isoformat() if uses_date else "")


def cached(root: Path, identity: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder for `identity`, and the summary that `build` returned when it filled that folder."""
    name = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())
    folder = root.resolve() / "tokens" / name
    if not _is_whole(folder):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not _is_whole(folder):
                    _build(folder, build)
        except OSError as error:
            raise NemoLiteError(
                f"The token cache in {root} cannot be written ({error}). Set cache_dir."
            ) from None
    return folder, json.loads((folder / _SUMMARY).read_bytes())


def _is_whole(folder: Path) -> bool:
    """A clean-up of old or large files may have taken some."""
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    draft = folder.with_suffix(".partial")
    for leftover in draft, folder:
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        (draft / _SUMMARY).write_text(json.dumps(build(draft)))
        sizes = {str(path.relative_to(draft)): path.stat().st_size for path in draft.rglob("*.*")}
        (draft / _SIZES).write_text(json.dumps(sizes))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
