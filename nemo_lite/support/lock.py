"""The lock that keeps a second process out of a folder that is being written.

`filelock` cannot serve. Without flock it never takes over from a killed process of another node, which a
requeued job has to do.
"""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from nemo_lite.support.errors import NemoLiteError


@contextmanager
def locked(path: Path, subject: str) -> Iterator[None]:
    """Hold the lock file `path`, or refuse at once. `subject` is what a message calls the folder."""
    in_use = f"{subject} is in use by a run or an export that is still going"
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(path.open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may keep the file open.
                if os.fstat(file.fileno()).st_nlink == 0:  # Its holder has removed it since it was opened.
                    raise BlockingIOError
            except BlockingIOError:
                raise NemoLiteError(f"{in_use}.") from None
            except OSError:  # Some cluster file systems are mounted without flock.
                held.enter_context(_owner_file(path.with_name(f"{path.name}-owner"), in_use))
        except OSError as error:
            raise NemoLiteError(f"{subject} cannot be written: {error.strerror}.") from None
        held.callback(path.unlink, missing_ok=True)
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
def _owner_file(path: Path, in_use: str) -> Iterator[None]:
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
            f"{in_use}, or that was killed. This file system has no locks that end with their process. "
            f"If that one has ended, remove {path}."
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
