"""What `resume` means for a folder as it stands."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from nemo_lite.checkpoint.manifest import MANIFEST, StoredCheckpoint, is_whole
from nemo_lite.checkpoint.reading import Damaged
from nemo_lite.checkpoint.run_folder import RunFolder, RunRecord, step_of
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class Start:
    checkpoint: StoredCheckpoint | None = None
    record: RunRecord | None = None  # It is set if the run goes on in its own folder.

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0

    @property
    def date(self) -> datetime.date:
        earlier = self.checkpoint.manifest if self.checkpoint else self.record
        return earlier.date if earlier else datetime.date.today()


def goes_on_in(folder: RunFolder, resume: str | None) -> bool:
    """Whether `resume` names the run that this folder holds."""
    if resume is None or not folder.has_results() or folder.record() is None:
        return False
    path, own = Path(resume).expanduser().resolve(), folder.path.resolve()
    return resume == "auto" or own in (path, path.parent, path.parent.parent)


def find_start(resume: str | None, folder: RunFolder) -> Start:
    """Where the run starts. This only reads the folder."""
    if resume is None:
        folder.check_free_to_train(can_resume=True)
        return Start()
    checkpoint = None if resume == "auto" else open_checkpoint(Path(resume).expanduser())
    if not goes_on_in(folder, resume):
        folder.check_free_to_train()
        return Start(checkpoint)
    if checkpoint is None:
        return Start(newest_checkpoint(folder), folder.record())
    later = [path for path in folder.checkpoints() if step_of(path) > checkpoint.manifest.step]
    if any(map(is_whole, later)):
        raise NemoLiteError(
            f"Going on from {resume} in its own folder would overwrite later checkpoints. "
            "Choose another output_dir."
        )
    return Start(checkpoint, folder.record())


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
