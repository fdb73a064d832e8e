"""A checkpoint's manifest, and the checks of its folder against it. docs/checkpoints.md gives the format."""

import datetime
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from nemo_lite.checkpoint.index import read_index
from nemo_lite.checkpoint.invariants import (
    DEPEND_ON_TOKENS,
    ORIGINS,
    ResumeInvariants,
    check_same_invariants,
    describe_changes,
)
from nemo_lite.checkpoint.reading import Damaged, load_plain, read_box, reading
from nemo_lite.data.prepare import PreparedData
from nemo_lite.data.store import TOKENIZATION_VERSION
from nemo_lite.hf.export_plan import ExportPlan
from nemo_lite.support.cache import file_hash, hash_of
from nemo_lite.support.errors import NemoLiteError

FORMAT_VERSION = 1
MANIFEST, LIGHTNING_STATE, EXPORT_FILES = "nemo_lite.json", "lightning.pt", "export_files"


class Manifest(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    format_version: int = FORMAT_VERSION
    step: int
    date: datetime.date
    has_optimizer: bool
    averaged_updates: int = 0  # If there are any, the stored weights are an average of that many.
    resume_invariants: ResumeInvariants
    export: ExportPlan
    tokenization_version: int = 1  # The first release stored none. `write` stores the current one.
    file_sizes: dict[str, int] = {}
    file_checksums: dict[str, str] = {}  # The first release stored none.

    def write(self, folder: Path, known_checksums: dict[str, str]) -> None:
        """Write the manifest into a folder whose other files are complete."""
        paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        values = self.model_dump(mode="json", by_alias=True) | {
            "tokenization_version": TOKENIZATION_VERSION,
            "file_sizes": {name: path.stat().st_size for name, path in paths.items()},
            "file_checksums": {
                name: known_checksums.get(name) or file_hash(path) for name, path in paths.items()
            },
        }
        (folder / MANIFEST).write_text(json.dumps(values | {"checksum": hash_of(values)}, indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            values = json.loads((folder / MANIFEST).read_bytes())
            has_checksums = "checksum" in values or "file_checksums" in values
            version, checksum = values["format_version"], values.pop("checksum", None)
            # If the checksum fits with our version in its place, only that number was damaged.
            if version > FORMAT_VERSION and checksum != hash_of(values | {"format_version": FORMAT_VERSION}):
                raise NemoLiteError(f"{folder} has format version {version}: it needs a newer nemo_lite.")
            if not has_checksums or checksum == hash_of(values):
                return cls.model_validate(values)
        except (ValueError, LookupError, TypeError):
            pass
        raise ValueError(f"{MANIFEST} is not what was saved")


@dataclass(frozen=True)
class StoredCheckpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "StoredCheckpoint":
        """This checks every file's size, and the content of all but the tensors' files."""
        if not (folder / MANIFEST).is_file():
            raise Damaged(
                f"{folder} is not a whole nemo_lite checkpoint, or is damaged: it has no {MANIFEST}."
            )
        with reading(folder):
            stored = cls(folder, Manifest.read(folder))
            for name, size in stored.manifest.file_sizes.items():
                if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} is missing or cut short")
            stored._check_files([name for name in stored.manifest.file_checksums if not _holds_tensors(name)])
        return stored

    def checked(self) -> "StoredCheckpoint":
        """Check the tensors' files too, while there is still time to choose another checkpoint."""
        with reading(self.folder):
            if self.manifest.file_checksums:
                self._check_files(list(filter(_holds_tensors, self.manifest.file_checksums)))
            else:
                self._parse_everything()
        return self

    def _check_files(self, names: list[str]) -> None:
        with ThreadPoolExecutor() as readers:
            checksums = readers.map(file_hash, [self.folder / name for name in names])
            for name, checksum in zip(names, checksums, strict=True):
                if checksum != self.manifest.file_checksums[name]:
                    raise ValueError(f"{name} is not what was saved")

    def _parse_everything(self) -> None:
        """Without checksums, the archives' own CRCs and the files' syntax are all that can be checked."""
        self.lightning_state()
        for path in self.folder.glob(f"{EXPORT_FILES}/*.json"):
            json.loads(path.read_bytes())
        for boxes in read_index(self.folder).values():
            for box in boxes:
                read_box(box, self.folder)

    def lightning_state(self) -> dict[str, Any]:
        with reading(self.folder):
            return load_plain(self.folder / LIGHTNING_STATE)

    def best_so_far(self) -> dict[str, Any]:
        """The state of the `Checkpoints` callback, which has the best step by `checkpoint.monitor`."""
        return self.lightning_state().get("callbacks", {}).get("Checkpoints", {})

    def check_resumable(self, invariants: dict[str, Any], data: PreparedData) -> list[str]:
        if not self.manifest.has_optimizer:
            raise NemoLiteError(
                f"{self.folder} holds only weights, so training cannot resume from it. `nemo-lite export` "
                "makes a model of it, from which a new run can start."
            )
        return self.check_same_run(invariants, data)

    def check_same_run(self, invariants: dict[str, Any], data: PreparedData) -> list[str]:
        """This returns the data keys whose rows are the same, but whose tokens we have corrected since."""
        before, version = self.manifest.resume_invariants, self.manifest.tokenization_version
        check_same_invariants(before, invariants, self.folder, but=DEPEND_ON_TOKENS)

        def is_corrected(key: str) -> bool:
            if version >= TOKENIZATION_VERSION or not (before.get(key) and invariants[key]):
                return False
            if ORIGINS in before:
                return before[ORIGINS][key] == data.origins[key]
            return bool(data.could_have_made and data.could_have_made(version, key, before[key]))

        changed = [key for key in ("data.train", "data.val") if before.get(key) != invariants[key]]
        corrected = list(filter(is_corrected, changed))
        # With other tokens, other rows may fit data.max_length.
        sizes = ["the sizes of the sources"] if "data.train" in corrected else []
        check_same_invariants(before, invariants, self.folder, but=corrected + sizes)
        return corrected

    def check_loadable(self, invariants: dict[str, Any]) -> None:
        """For scoring, only what gives the stored tensors their meaning must agree."""
        keys = ["the labels", *(key for key in invariants if key.startswith("peft."))]
        keys += ["model.quantize", "model.freeze", "model.new_tokens"]
        if invariants["peft.name"] == "lora" or invariants["model.freeze"]:
            keys.append("model.path")
        if changes := describe_changes(self.manifest.resume_invariants, invariants, keys):
            raise NemoLiteError(f"The weights in {self.folder} do not fit this config: {changes}.")

    def export_plan(self) -> ExportPlan:
        root = self.folder / EXPORT_FILES
        files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        return self.manifest.export.model_copy(update={"files": files})


def _holds_tensors(name: str) -> bool:
    return name.endswith(".distcp")


def is_whole(folder: Path, read_tensors: bool = True) -> bool:
    try:
        stored = StoredCheckpoint.open(folder)
        if read_tensors:
            stored.checked()
    except Damaged:
        return False
    return True
