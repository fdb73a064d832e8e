"""Where this process stands among the ranks, whoever started them."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_size: int = 1

    @classmethod
    def from_launcher(cls) -> "Placement | None":
        """The placement that torchrun or srun gave this process, if one of them started it."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
            local_size = int(env.get("LOCAL_WORLD_SIZE", world_size))
            return cls(rank, int(env.get("LOCAL_RANK", rank % local_size)), world_size, local_size)
        interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
        world_size = int(env.get("SLURM_NTASKS", 1))
        if world_size > 1 and "SLURM_PROCID" in env and not interactive:
            local_size = world_size // int(env.get("SLURM_NNODES", 1))
            return cls(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), world_size, local_size)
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
