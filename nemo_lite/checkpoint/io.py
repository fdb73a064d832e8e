"""Lightning's checkpoint plugin: a folder that all ranks write, and that appears whole or not at all."""

import io
import pickle
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import CheckpointIO
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config

from nemo_lite.checkpoint.index import INDEX, write_index
from nemo_lite.checkpoint.manifest import EXPORT_FILES, LIGHTNING_STATE, MANIFEST, Manifest, StoredCheckpoint
from nemo_lite.checkpoint.tensors import Box, save_boxes
from nemo_lite.parallel.collectives import on_first_rank
from nemo_lite.support import console, files
from nemo_lite.support.errors import NemoLiteError

# Under this key, Lightning's checkpoint dict holds a Snapshot to save, or a StoredCheckpoint to load.
OUR_STATE = "nemo_lite"
_PARTS = (MANIFEST, LIGHTNING_STATE, EXPORT_FILES, INDEX, "metadata.json", "common.pt")


@dataclass(frozen=True)
class Snapshot:
    manifest: Manifest
    boxes: list[Box]


class DistributedCheckpointIO(CheckpointIO):
    group: dist.ProcessGroup

    def __init__(self, background: bool) -> None:
        self._background = background
        self._saving: Future[None] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """`storage_options={"when_saved": function}` runs it on the first rank after the save."""
        self.wait()
        snapshot, when_saved = checkpoint[OUR_STATE], (storage_options or {}).get("when_saved")
        lightning_state = _plain_data({key: value for key, value in checkpoint.items() if key != OUR_STATE})
        # A caller without it, such as ModelCheckpoint, deletes the older checkpoint once this returns.
        if not (self._background and when_saved):
            self._write(Path(path), snapshot, lightning_state, when_saved)
            return
        copies = [replace(box, values=box.values.to("cpu", copy=True)) for box in snapshot.boxes]
        snapshot, writer = replace(snapshot, boxes=copies), ThreadPoolExecutor(1)
        self._saving = writer.submit(self._write, Path(path), snapshot, lightning_state, when_saved)
        writer.shutdown(wait=False)

    def wait(self, only_if_done: bool = False) -> None:
        """Raise what a background save has raised."""
        if self._saving is not None and (self._saving.done() or not only_if_done):
            saving, self._saving = self._saving, None
            saving.result()

    def teardown(self) -> None:
        self.wait()

    def _write(
        self, folder: Path, snapshot: Snapshot, lightning_state: bytes, when_saved: Callable[[], None] | None
    ) -> None:
        def start() -> Path:
            is_ours = all(path.name in _PARTS or path.suffix == ".distcp" for path in folder.glob("*"))
            files.check_replaceable(folder, "a checkpoint", is_ours)
            return files.start_draft(folder)

        def finish() -> None:
            if failures := [outcome for outcome in outcomes if isinstance(outcome, OSError)]:
                raise failures[0]
            write_index(draft, [box for saved in outcomes for box in saved.boxes])
            files.write_files(draft / EXPORT_FILES, snapshot.manifest.export.files)
            (draft / LIGHTNING_STATE).write_bytes(lightning_state)
            # With these two, Megatron's dist_checkpointing reads the folder as its own.
            save_config(CheckpointingConfig("torch_dist"), str(draft))
            (draft / "common.pt").write_bytes(_serialized({}))
            snapshot.manifest.write(draft, {saved.name: saved.checksum for saved in outcomes})
            files.publish_draft(folder)
            if when_saved is not None:
                when_saved()

        try:
            draft = on_first_rank(start, self.group)
            outcomes: list[Any] = save_boxes(snapshot.boxes, draft, self.group)
            on_first_rank(finish, self.group)
        except OSError as error:
            free = shutil.disk_usage(next(path for path in folder.resolve().parents if path.exists())).free
            files.discard_draft(folder)
            raise NemoLiteError(
                f"Could not write the checkpoint {folder}, with {free / 2**30:.1f} GiB of disk free "
                f"({error}). Earlier checkpoints are whole."
            ) from None

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        stored = StoredCheckpoint.open(Path(path))
        return stored.lightning_state() | {OUR_STATE: stored}

    def remove_checkpoint(self, path: Any) -> None:
        files.remove_folder(Path(path))


def _plain_data(checkpoint: dict[str, Any]) -> bytes:
    """Checkpoints load with `weights_only`. State that it refuses is left out, or a resume would fail."""
    for section in (checkpoint.get("callbacks", {}), checkpoint):
        for key in [key for key, value in section.items() if not _loads_safely(value)]:
            console.warn(
                f"The checkpoint leaves out the state of {key}: only tensors and plain values are kept."
            )
            del section[key]
    return _serialized(checkpoint)


def _serialized(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loads_safely(value: Any) -> bool:
    try:
        torch.load(io.BytesIO(_serialized(value)), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True
