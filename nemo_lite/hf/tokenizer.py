"""The model's tokenizer and chat template, and what a run changes about them."""

import datetime
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from nemo_lite.hf.locate import locate
from nemo_lite.hf.side_files import (
    PROCESSOR_TEMPLATE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    matches_any,
    read_json,
)
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.files import write_files

WITH_TOOLS = "with_tools"
_TEMPLATES = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class TokenizerChanges:
    chat_template: str | None = None  # It replaces the source's.
    stop_token_ids: tuple[int, ...] = ()  # These tokens ended the trained answers.
    pad_token: str | None = None  # Only a model with a head needs one.
    pad_token_id: int | None = None
    template_options: dict[str, Any] = field(default_factory=dict)  # They become the template's defaults.


def has_tokenizer(source: ModelSource) -> bool:
    return any(matches_any(name, VOCABULARIES) for name in source.side_files)


def load_tokenizer(source: ModelSource) -> Any:
    if not has_tokenizer(source):
        raise NemoLiteError(
            f"model.path: {source.name} has no tokenizer, so only rows of token ids can be read."
        )
    from transformers import AutoTokenizer  # This takes seconds, and a cached run never needs it.

    try:
        with _folder_of(source) as folder:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # The tokenizers library raises plain `Exception`s.
        if "trust_remote_code" in str(error):
            raise NemoLiteError(
                f"model.path: the tokenizer of {source.name} needs the code in its folder. "
                "If you trust that code, set model.trust_remote_code=true."
            ) from None
        reason = " ".join(str(error).split())
        raise NemoLiteError(f"model.path: the tokenizer of {source.name} does not load ({reason}).") from None
    if not tokenizer.chat_template:
        tokenizer.chat_template = source.side_json(PROCESSOR_TEMPLATE).get("chat_template")
    return tokenizer


@contextmanager
def _folder_of(source: ModelSource) -> Iterator[Path]:
    if not source.is_edited:
        yield source.folder
        return
    with TemporaryDirectory() as folder:
        write_files(Path(folder), source.side_files | {"config.json": json.dumps(source.config).encode()})
        yield Path(folder)


def tokenizer_stamp(source: ModelSource, chat_template: str | None, date: datetime.date) -> list[Any]:
    """The identity of the files that turn text into ids. It loads no tokenizer."""
    templates = [
        text
        for name, text in source.side_files.items()
        if name.endswith((".jinja", TOKENIZER_CONFIG, PROCESSOR_TEMPLATE))
    ]
    uses_date = b"strftime_now" in (chat_template.encode() if chat_template else b"".join(templates))
    hashes = {name: xxhash.xxh3_128_hexdigest(content) for name, content in source.side_files.items()}
    return [hashes, chat_template, date.isoformat() if uses_date else None]


def read_chat_template(name: str, source: ModelSource) -> str:
    """`data.chat_template`: a Jinja file, a `tokenizer_config.json`, another model, or `with_tools`."""
    if name == WITH_TOOLS:
        return _with_tools(source)
    path = Path(name).expanduser()
    if not path.exists() and path.suffix in (".jinja", ".jinja2", ".j2", ".txt", ".json"):
        raise NemoLiteError(f"data.chat_template: the file {name} does not exist.")
    if not path.is_file():
        folder = locate("data.chat_template", name, None, [TEMPLATE_FILE, TOKENIZER_CONFIG])
        path = folder / (TEMPLATE_FILE if (folder / TEMPLATE_FILE).exists() else TOKENIZER_CONFIG)
    template = None
    if path.suffix != ".json":
        try:
            template = path.read_text("utf-8-sig")
        except UnicodeError:
            raise NemoLiteError(f"data.chat_template: {path} is not UTF-8 text.") from None
    elif path.exists():
        template = read_json(path).get("chat_template")
    if not (template := _default_of(template)):
        raise NemoLiteError(f"data.chat_template: {name} has no chat template.")
    return template


def _with_tools(source: ModelSource) -> str:
    """The model keeps its own turns, so it has only the calls to learn. A base model gets plain ones."""
    stored = (source.side_json(name).get("chat_template") for name in (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE))
    own = source.side_files.get(TEMPLATE_FILE, b"").decode() or _default_of(next(filter(None, stored), None))
    ours, plain = ((_TEMPLATES / f"{name}.jinja").read_text() for name in (WITH_TOOLS, "plain_turns"))
    if own and ours.splitlines()[0] in own:  # It is the export of a run that had this template.
        return own
    return ours.rstrip() + (own or plain)


def _default_of(template: Any) -> str | None:
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template
