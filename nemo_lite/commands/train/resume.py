"""Where a run starts, given `resume` and what its folder holds."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from nemo_lite.checkpoint.find import newest_checkpoint, open_checkpoint
from nemo_lite.checkpoint.manifest import StoredCheckpoint, is_whole
from nemo_lite.checkpoint.run_folder import RunFolder, RunRecord, step_of
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class Start:
    checkpoint: StoredCheckpoint | None = None
    record: RunRecord | None = None  # It is set if the run resumes in its own folder.

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0

    def is_over(self, total_steps: int) -> bool:
        """Whether the folder's run has taken all its steps, or has stopped early."""
        ending = self.record.ending if self.record else None
        return ending is not None and ending.is_final and ending.planned_steps == total_steps

    @property
    def date(self) -> datetime.date:
        earlier = self.checkpoint.manifest if self.checkpoint else self.record
        return earlier.date if earlier else datetime.date.today()


def resumes_in(folder: RunFolder, resume: str | None) -> bool:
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
    if not resumes_in(folder, resume):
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
