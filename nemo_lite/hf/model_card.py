"""An export's `README.md`, in the Hub's format. It names no local path, as it is meant to be published."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nemo_lite.support import files
from nemo_lite.support.cache import hash_of
from nemo_lite.task_specs import TASKS

CARD = "README.md"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SIGNATURE = "<!-- nemo_lite wrote this card, and replaces it only as long as nobody edits it: {} -->\n"
# These resume invariants are hashes, or are said elsewhere in the card or the model's config.
_NOT_SHOWN = ("task.name", "model.path", "model.reference", "data.train", "data.val", "the labels")


def write_model_card(
    folder: Path, base_model: str | None, settings: Mapping[str, Any], step: int, metrics: Mapping[str, float]
) -> None:
    """Also for the adapter inside `folder`. `settings` are the run's resume invariants."""
    is_on_hub = base_model and _HUB_ID.fullmatch(base_model) and not Path(base_model).exists()
    hub_id = base_model if is_on_hub else None
    start = f"`{hub_id}`" if hub_id else "a model that is not on the Hub" if base_model else "random weights"
    task = TASKS[settings["task.name"]]
    shown = {key: value for key, value in settings.items() if key not in _NOT_SHOWN and _is_shown(value)}
    if settings.get("peft.name") != "lora":
        shown = {key: value for key, value in shown.items() if not key.startswith("peft.")}
    scores = {name: f"{value:.4g}" for name, value in metrics.items() if name != "tokens_per_s"}
    tables = _table("Metric", scores) + _table("Setting", {key: f"`{value}`" for key, value in shown.items()})

    for place, library, kind in (
        (folder, "transformers", "model"),
        (folder / "adapter", "peft", "LoRA adapter"),
    ):
        metadata = {
            "library_name": library,
            "pipeline_tag": "text-classification" if task.has_head else "text-generation",
            "tags": ["nemo-lite", task.name],
            **({"base_model": hub_id} if hub_id else {}),
        }
        text = (
            f"---\n{yaml.safe_dump(metadata)}---\n\n# Model card\n\n"
            f"This {kind} was trained from {start} with nemo_lite, "
            f"for {step:,} steps of `task={task.name}`.\n\n"
        )
        if library == "peft" and settings.get("peft.modules_to_save"):
            text += "vLLM refuses an adapter with `modules_to_save`. Give it the merged model instead.\n\n"
        if place.is_dir():
            _write_unless_edited(place / CARD, text + tables)


def _is_shown(value: Any) -> bool:
    """A loss of the user's own may have any option, so text that could be a path is left out."""
    return value not in (None, [], {}) and not re.search(r"[/\\]", str(value))


def _table(heading: str, rows: Mapping[str, str]) -> str:
    lines = "".join(f"| `{name}` | {value} |\n" for name, value in rows.items())
    return f"## {heading}s\n\n| {heading} | Value |\n|---|---|\n{lines}\n" if rows else ""


def _signed(text: str) -> str:
    return text + _SIGNATURE.format(hash_of(text))


def _write_unless_edited(path: Path, text: str) -> None:
    if path.exists():
        old = path.read_text("utf-8", "replace")
        if old != _signed(old.rpartition("<!--")[0]) or old == _signed(text):
            return
    files.write_text(path, _signed(text))
