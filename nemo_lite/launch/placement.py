"""This process's rank and the world's size, as torchrun, srun or our own supervisor set them."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass

from nemo_lite.support.errors import NemoLiteError

_FIRST_RESERVED_STEP = 0xFFFFFFF0  # SLURM numbers a batch script and salloc's shell above this.


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_size: int = 1

    def __post_init__(self) -> None:
        if self.world_size % self.local_size or self.rank % self.local_size != self.local_rank:
            raise NemoLiteError(
                f"Rank {self.rank} of {self.world_size} is number {self.local_rank} on its node. "
                "Every node needs the same number of ranks, numbered node by node: "
                "give srun --ntasks-per-node and --distribution=block. "
                "Another launcher must set LOCAL_WORLD_SIZE."
            )

    @classmethod
    def from_launcher(cls) -> "Placement | None":
        """The placement that torchrun or srun gave this process. A world of one needs no launcher."""
        env = os.environ
        # enroot's hook for PyTorch containers copies RANK and WORLD_SIZE from SLURM, but no node's size.
        copies_slurm = "LOCAL_WORLD_SIZE" not in env and all(
            env.get(name) == env.get(source)
            for name, source in (("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_NTASKS"))
        )
        if "RANK" in env and "WORLD_SIZE" in env and not copies_slurm:
            rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
            local_size, local_rank = int(env.get("LOCAL_WORLD_SIZE", world_size)), env.get("LOCAL_RANK")
        elif _is_srun_task():
            # A step may use fewer tasks and nodes than its job has.
            rank = int(env["SLURM_PROCID"])
            world_size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
            nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
            local_size, local_rank = math.ceil(world_size / nodes), env.get("SLURM_LOCALID")
        else:
            return None
        if world_size <= 1:
            return None
        return cls(rank, int(local_rank or rank % local_size), world_size, local_size)

    @property
    def nodes(self) -> int:
        return self.world_size // self.local_size

    def as_env(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.local_size),
        }


def _is_srun_task() -> bool:
    """A batch script and an interactive shell have their job's variables too, but are not among its tasks."""
    env, step = os.environ, os.environ.get("SLURM_STEP_ID")
    is_named_as_a_shell = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if "SLURM_PROCID" not in env:
        return False
    if step is None:
        return env.get("ENVIRONMENT") != "BATCH" and not is_named_as_a_shell
    if int(step) >= _FIRST_RESERVED_STEP:
        return False
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_TASK_PID") == str(os.getpid()):
        return True
    # The tasks that a shell of `srun --pty` starts inherit this variable from it, but not its terminal.
    is_the_jobs_own_shell = env.get("SLURM_JOB_NAME") == "bash" and step == "0"
    return not (is_the_jobs_own_shell or _has_terminal())


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def schedule_for_gloo() -> None:
    """gloo's socket thread spins if it pre-empts the holder of its lock, which SCHED_BATCH prevents."""
    with suppress(OSError):  # Some sandboxes forbid this, and it only adds speed.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
