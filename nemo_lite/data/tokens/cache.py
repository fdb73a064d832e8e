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

from nemo_lite.data.tokens.tokenizer import TOKENIZER_CONFIG
from nemo_lite.errors import NemoLiteError
from nemo_lite.model.source import TOKENIZER_FILES, ModelSource

_SUMMARY = "summary.json"
_DATA_PACKAGE = Path(__file__).parents[1]
_CODE = ["example.py", "prepare.py", "store.py", "tokens/*.py", "rows.py", "rows/*.py"]


def tokenizer_stamp(source: ModelSource, chat_template: str | None, date: datetime.date) -> str:
    """The identity of all that turns text into ids, this code included. It loads no tokenizer."""
    digest = xxhash.xxh3_128(repr((chat_template, version("transformers"), version("tokenizers"))).encode())
    uses_date = "strftime_now" in (chat_template or "")
    patterns = ["generation_config.json", *TOKENIZER_FILES, *["*.py"] * source.trust_remote_code]
    paths = [path for pattern in patterns for path in sorted(source.folder.glob(pattern))]
    for path in paths + [path for pattern in _CODE for path in sorted(_DATA_PACKAGE.glob(pattern))]:
        content = path.read_bytes()
        digest.update(f"{path.name} {len(content)}".encode())
        digest.update(content)
        if chat_template is None and (path.suffix == ".jinja" or path.name == TOKENIZER_CONFIG):
            uses_date |= b"strftime_now" in content
    return digest.hexdigest() + (date.isoformat() if uses_date else "")


def cached(root: Path, identity: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder for `identity`, and the summary that `build` returned when it filled that folder."""
    name = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())
    folder = root.resolve() / "tokens" / name
    if not (folder / _SUMMARY).exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not (folder / _SUMMARY).exists():
                    _build(folder, build)
        except OSError as error:
            raise NemoLiteError(
                f"The token cache in {root} cannot be written ({error}). Set cache_dir."
            ) from None
    return folder, json.loads((folder / _SUMMARY).read_bytes())


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    draft = folder.with_suffix(".partial")
    for leftover in draft, folder:  # of a killed run, or of a clean-up that took only some files
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        (draft / _SUMMARY).write_text(json.dumps(build(draft)))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
