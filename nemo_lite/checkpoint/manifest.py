"""A checkpoint folder, as far as JSON describes it. docs/checkpoints.md gives the format."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nemo_lite.hf.export import ExportPlan
from nemo_lite.hf.source import read_json
from nemo_lite.support.errors import NemoLiteError

FORMAT_VERSION = 1
MANIFEST, LIGHTNING_STATE, EXPORT_FILES = "nemo_lite.json", "lightning.pt", "export_files"
_OPAQUE = {
    "model.path": "another model",
    "data.train": "other training rows, or another tokenizer or chat template",
    "data.val": "other validation rows",
    "the labels": "other classes",
}


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    date: datetime.date
    has_optimizer: bool
    maths: dict[str, Any]
    export: ExportPlan
    file_sizes: dict[str, int] = {}


class NotWhole(NemoLiteError):
    pass


@dataclass(frozen=True)
class StoredCheckpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "StoredCheckpoint":
        if not (folder / MANIFEST).is_file():
            raise NotWhole(f"{folder} is not a whole nemo_lite checkpoint: it has no {MANIFEST}.")
        try:
            values = read_json(folder / MANIFEST)
        except NemoLiteError as error:
            raise NotWhole(str(error)) from None
        version = values.get("format_version") if isinstance(values, dict) else None
        if not isinstance(version, int):
            raise NotWhole(f"{folder / MANIFEST} is damaged: it has no format_version.")
        if version > FORMAT_VERSION:
            raise NemoLiteError(f"{folder} has format version {version}: it needs a newer nemo_lite.")
        try:
            manifest = Manifest.model_validate(values)
        except ValidationError as error:
            raise NotWhole(f"{folder / MANIFEST} is damaged at {error.errors()[0]['loc']}.") from None
        for name, size in manifest.file_sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise NotWhole(f"{folder} is not a whole checkpoint: {name} is missing or cut short.")
        return cls(folder, manifest)

    def check_resumable(self, maths: dict[str, Any]) -> None:
        if not self.manifest.has_optimizer:
            raise NemoLiteError(f"{self.folder} holds only weights, so training cannot resume from it.")
        check_same_invariants(self.manifest.maths, maths, self.folder)

    def check_loadable(self, maths: dict[str, Any]) -> None:
        """For scoring, only what gives the stored tensors their meaning must agree."""
        keys = ["the labels", *(key for key in maths if key.startswith("peft."))]
        keys += ["model.path"] * (maths["peft.name"] == "lora")
        if changes := _changes(self.manifest.maths, maths, keys):
            raise NemoLiteError(f"The weights in {self.folder} do not fit this config: {changes}.")

    def export_plan(self) -> ExportPlan:
        root = self.folder / EXPORT_FILES
        files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        return self.manifest.export.model_copy(update={"files": files})


def is_whole(folder: Path) -> bool:
    try:
        StoredCheckpoint.open(folder)
    except NotWhole:
        return False
    return True


def check_same_invariants(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    if changes := _changes(before, now, before | now):
        raise NemoLiteError(
            f"Cannot resume from {folder}, because this would change the maths: {changes}. "
            "Restore the old values, or start a new run in another output_dir."
        )


def _changes(before: dict[str, Any], now: dict[str, Any], keys: Iterable[str]) -> str:
    return "; ".join(
        f"{key} ({_OPAQUE.get(key) or f'{before.get(key)} before, {now.get(key)} now'})"
        for key in keys
        if before.get(key) != now.get(key)
    )
