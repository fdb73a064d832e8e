"""Where this process stands among the ranks, whoever started them."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass

from nemo_lite.support.errors import NemoLiteError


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
                "give srun --ntasks-per-node and --distribution=block."
            )

    @classmethod
    def from_launcher(cls) -> "Placement | None":
        """The placement that torchrun or srun gave this process, if one of them started it."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
            local_size = int(env.get("LOCAL_WORLD_SIZE", world_size))
            return cls(rank, int(env.get("LOCAL_RANK", rank % local_size)), world_size, local_size)
        interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
        # A batch script has its job's variables too, but only srun starts the job's tasks.
        without_srun = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
        world_size = int(env.get("SLURM_NTASKS", 1))
        if world_size > 1 and "SLURM_PROCID" in env and not interactive and not without_srun:
            rank, nodes = int(env["SLURM_PROCID"]), int(env.get("SLURM_NNODES", 1))
            local_size = math.ceil(world_size / nodes)
            return cls(rank, int(env.get("SLURM_LOCALID", rank % local_size)), world_size, local_size)
        return None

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


def schedule_for_gloo() -> None:
    """gloo's socket thread spins if it pre-empts the thread that holds its lock. This policy never does."""
    with suppress(OSError):  # some sandboxes forbid it, and it is only faster
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
