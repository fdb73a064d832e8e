"""A checkpoint folder, as far as JSON describes it. docs/checkpoints.md gives the format."""

import datetime
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from nemo_lite.checkpoint.invariants import ResumeInvariants, check_same_invariants, describe_changes
from nemo_lite.hf.export import ExportPlan
from nemo_lite.support.errors import NemoLiteError

FORMAT_VERSION = 1
MANIFEST, LIGHTNING_STATE, EXPORT_FILES = "nemo_lite.json", "lightning.pt", "export_files"


class Manifest(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    format_version: int = FORMAT_VERSION
    step: int
    date: datetime.date
    has_optimizer: bool
    resume_invariants: ResumeInvariants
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
            values = json.loads((folder / MANIFEST).read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise NemoLiteError(f"{folder} has format version {version}: it needs a newer nemo_lite.")
            manifest = Manifest.model_validate(values)
        except (ValueError, LookupError, TypeError):
            raise NotWhole(f"{folder / MANIFEST} is damaged.") from None
        for name, size in manifest.file_sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise NotWhole(f"{folder} is not a whole checkpoint: {name} is missing or cut short.")
        return cls(folder, manifest)

    def check_resumable(self, invariants: dict[str, Any]) -> None:
        if not self.manifest.has_optimizer:
            raise NemoLiteError(f"{self.folder} holds only weights, so training cannot resume from it.")
        check_same_invariants(self.manifest.resume_invariants, invariants, self.folder)

    def check_loadable(self, invariants: dict[str, Any]) -> None:
        """For scoring, only what gives the stored tensors their meaning must agree."""
        keys = ["the labels", *(key for key in invariants if key.startswith("peft."))]
        if invariants["peft.name"] == "lora":
            keys.append("model.path")
        if changes := describe_changes(self.manifest.resume_invariants, invariants, keys):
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
