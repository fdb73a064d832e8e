"""Find the checkpoint that a path means, and skip damaged ones."""

from pathlib import Path

from nemo_lite.checkpoint.manifest import MANIFEST, StoredCheckpoint
from nemo_lite.checkpoint.reading import Damaged
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


def open_checkpoint(path: Path) -> StoredCheckpoint:
    """A checkpoint, or the newest whole one of a run's folder."""
    if not path.is_dir():
        raise NemoLiteError(f"There is no checkpoint folder {path}.")
    run = RunFolder(path.parent if path.name == "checkpoints" else path)
    if (path / MANIFEST).exists() or not run.checkpoints():
        return StoredCheckpoint.open(path).checked()
    if (newest := newest_checkpoint(run)) is None:
        raise NemoLiteError(f"Every checkpoint of {path} is damaged.")
    return newest


def newest_checkpoint(folder: RunFolder) -> StoredCheckpoint | None:
    for path in folder.checkpoints():
        try:
            return StoredCheckpoint.open(path).checked()
        except Damaged as fault:
            console.warn(f"{fault} It is passed over.")
    return None
