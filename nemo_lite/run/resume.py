"""What `resume` means for a folder as it stands."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from nemo_lite.checkpoint.manifest import MANIFEST, NotWhole, StoredCheckpoint
from nemo_lite.checkpoint.run_folder import RunFolder, RunRecord
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class Start:
    checkpoint: StoredCheckpoint | None = None
    record: RunRecord | None = None  # of the run that goes on in this folder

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
        folder.check_unused(can_resume=True)
        return Start()
    checkpoint = None if resume == "auto" else open_checkpoint(Path(resume).expanduser())
    if not goes_on_in(folder, resume):
        folder.check_unused()
        return Start(checkpoint)
    newest = newest_checkpoint(folder)
    if checkpoint and newest and newest.manifest.step > checkpoint.manifest.step:
        raise NemoLiteError(
            f"Going on from {resume} in its own folder would overwrite later checkpoints. "
            "Choose another output_dir."
        )
    return Start(checkpoint or newest, folder.record())


def open_checkpoint(path: Path) -> StoredCheckpoint:
    """A checkpoint, or the newest whole one of a run's folder."""
    if not path.is_dir():
        raise NemoLiteError(f"There is no checkpoint folder {path}.")
    run = RunFolder(path.parent if path.name == "checkpoints" else path)
    newest = None if (path / MANIFEST).exists() else newest_checkpoint(run)
    return newest or StoredCheckpoint.open(path)


def newest_checkpoint(folder: RunFolder) -> StoredCheckpoint | None:
    for path in folder.checkpoints():
        try:
            return StoredCheckpoint.open(path)
        except NotWhole as fault:
            console.warn(f"{fault} It is passed over.")
    return None
