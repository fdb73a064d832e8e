"""An export's `README.md`, in the Hub's format. It names no local path, as it is meant to be published."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nemo_lite.config.task_specs import TASKS
from nemo_lite.families.table import SCORE
from nemo_lite.hf.adapter import StoredAdapter, adapter_in
from nemo_lite.support import files
from nemo_lite.support.cache import hash_of

CARD = "README.md"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SIGNATURE = "<!-- nemo_lite wrote this card, and replaces it only as long as nobody edits it: {} -->\n"
_CODE = r"`(?:[^`|\\]|\\[|u])+`"
_TABLE_LINE = re.compile(rf"|## \w+|\| \w+ \| Value \||\|---\|---\||\| {_CODE} \| (?:{_CODE}|[\w.+-]+) \|")
# These resume invariants are hashes, or are said elsewhere in the card or the model's config.
_NOT_SHOWN = ("task.name", "model.path", "model.reference", "data.train", "data.val", "the labels")


def write_model_card(
    folder: Path, base_model: str | None, settings: Mapping[str, Any], step: int, metrics: Mapping[str, float]
) -> None:
    """An adapter inside `folder` gets a card too. `settings` are the run's resume invariants."""
    adapter = adapter_in(folder)
    hub_id, start = _origin(adapter.config.base_model_name_or_path if adapter else base_model)
    if adapter and adapter.notes.continues_adapter:
        start = f"an earlier adapter of {start}"
    task = TASKS[settings["task.name"]]
    shown = {key: value for key, value in settings.items() if key not in _NOT_SHOWN and _is_shown(value)}
    if settings.get("peft.name") != "lora":
        shown = {key: value for key, value in shown.items() if not key.startswith("peft.")}
    scores = {name: f"{value:.4g}" for name, value in metrics.items() if name != "tokens_per_s"}
    tables = _table("Metric", scores) + _table("Setting", {key: _code(value) for key, value in shown.items()})

    training = f"was trained from {start} with nemo_lite, for {step:,} steps of `task={task.name}`.\n\n"
    header = _header("transformers", task.has_head, hub_id, [task.name])
    _write_unless_edited(folder / CARD, f"{header}This model {training}{tables}")
    if adapter:
        text = _header("peft", task.has_head, hub_id, [task.name]) + f"This LoRA adapter {training}"
        if adapter.config.modules_to_save:
            text += "vLLM refuses an adapter with `modules_to_save`. Give it the merged model instead.\n\n"
        if adapter.notes.quantize:
            text += "It was trained on a base in NF4, with no double quantization, and needs such a base.\n\n"
        _write_unless_edited(adapter.folder / CARD, text + tables)


def write_card_of_merged(folder: Path, base_model: str, adapter: StoredAdapter) -> None:
    """The tables of the adapter's own card carry over, if we wrote it."""
    hub_id, base = _origin(base_model)
    text = _header("transformers", SCORE in adapter.shapes, hub_id, [])
    text += f"This model is {base} with a LoRA adapter merged into it by nemo_lite.\n\n"
    _, heading, rest = (_own_text(adapter.folder / CARD) or "").partition("\n## ")
    # The card may come from anyone, or from a version that did not keep names within their code spans.
    tables = "\n".join(filter(_TABLE_LINE.fullmatch, (heading.lstrip() + rest).split("\n")))
    settings = {"peft.rank": f"`{adapter.config.r}`", "peft.alpha": f"`{adapter.config.lora_alpha:g}`"}
    _write_unless_edited(folder / CARD, text + (tables or _table("Setting", settings)))


def _origin(model: str | None) -> tuple[str | None, str]:
    """The model's hub id, and what a card calls it."""
    if model and _HUB_ID.fullmatch(model) and not Path(model).exists():
        return model, _code(model)
    return None, "a model that is not on the Hub" if model else "random weights"


def _header(library: str, has_head: bool, hub_id: str | None, tags: list[str]) -> str:
    metadata = {
        "library_name": library,
        "pipeline_tag": "text-classification" if has_head else "text-generation",
        "tags": ["nemo-lite", *tags],
        **({"base_model": hub_id} if hub_id else {}),
    }
    return f"---\n{yaml.safe_dump(metadata)}---\n\n# Model card\n\n"


def _is_shown(value: Any) -> bool:
    """A loss of the user's own may have any option, so text that could be a path is left out."""
    return value not in (None, "", [], {}) and not re.search(r"[/\\]", str(value))


def _code(value: Any) -> str:
    """A code span. A backtick, a line break or a table's bar would end it, and let the rest be HTML."""
    text = "".join(
        each if each.isprintable() and each not in "`\\" else f"\\u{ord(each):04x}" for each in str(value)
    )
    return "`" + text.replace("|", "\\|") + "`"


def _table(heading: str, rows: Mapping[str, str]) -> str:
    lines = "".join(f"| {_code(name)} | {value} |\n" for name, value in rows.items())
    return f"## {heading}s\n\n| {heading} | Value |\n|---|---|\n{lines}\n" if rows else ""


def _signed(text: str) -> str:
    return text + _SIGNATURE.format(hash_of(text))


def _own_text(path: Path) -> str | None:
    """The card without its signature, if we wrote it and nobody has edited it."""
    content = path.read_text("utf-8", "replace") if path.is_file() else ""
    text = content.rpartition("<!--")[0]
    return text if content == _signed(text) else None


def _write_unless_edited(path: Path, text: str) -> None:
    if not path.exists() or _own_text(path) not in (None, text):
        files.write_text(path, _signed(text))
