"""The lock that keeps a second run out of an `output_dir`."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from nemo_lite.support.errors import NemoLiteError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = held.enter_context((folder / ".lock").open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may keep the file open.
            except BlockingIOError:
                raise NemoLiteError(f"output_dir {folder} is in use by a run that is still going.") from None
            except OSError:  # Some cluster file systems are mounted without flock.
                held.enter_context(_owner_file(folder / ".lock-owner"))
        except OSError as error:
            raise NemoLiteError(f"output_dir {folder} cannot be written: {error.strerror}.") from None
        yield


class _Owner(BaseModel):
    host: str
    pid: int
    slurm_job: str | None
    slurm_restarts: int

    def is_followed_by(self, later: "_Owner") -> bool:
        """Whether the process `later` can tell that this one has ended."""
        if self.slurm_job == later.slurm_job and self.slurm_restarts < later.slurm_restarts:
            return True
        return self.host == later.host and not Path(f"/proc/{self.pid}").exists()


@contextmanager
def _owner_file(path: Path) -> Iterator[None]:
    """A kill leaves this file behind, so it says whose it is."""
    this_process = _Owner(
        host=socket.gethostname(),
        pid=os.getpid(),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        slurm_restarts=int(os.environ.get("SLURM_RESTART_COUNT") or 0),
    )
    with suppress(FileNotFoundError, ValidationError):
        if _Owner.model_validate_json(path.read_bytes()).is_followed_by(this_process):
            path.unlink()
    try:
        with path.open("x") as file:
            file.write(this_process.model_dump_json())
    except FileExistsError:
        raise NemoLiteError(
            f"output_dir {path.parent} is in use by a run that is still going, or that was killed. This file "
            f"system has no locks that end with their process. If that run has ended, remove {path}."
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
