"""The devices and ranks that `trainer.*` asks for, checked against the machine and the launcher."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from nemo_lite.backends.runtime import Runtime, device_type_for
from nemo_lite.config.schema import ParallelSettings, Settings
from nemo_lite.launch.placement import Placement
from nemo_lite.parallel.grid import RankGrid
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL = (10, 0)


@dataclass(frozen=True)
class Hardware:
    runtime: Runtime
    layout: Layout
    devices: list[torch.device]  # Each of this node's ranks has one.
    launched: Placement | None  # It is set if torchrun or srun started the ranks.
    rank_environment: dict[str, str]  # The ranks that this process starts get these variables.

    @classmethod
    def resolve(cls, settings: Settings) -> "Hardware":
        trainer, launched = settings.trainer, Placement.from_launcher()
        limit = connection_limit(settings.parallel)
        if launched:  # This process is a rank, and its driver reads the variable before it names any GPU.
            os.environ.update(limit)
        device_type = device_type_for(trainer)
        available = torch.cuda.device_count() if device_type == "cuda" else 1
        if isinstance(trainer.devices, list):
            if device_type == "cpu":
                raise NemoLiteError(
                    "trainer.devices lists GPUs, and this run is on the CPU: give a number of ranks."
                )
            indices = trainer.devices
        elif isinstance(trainer.devices, int) and trainer.devices > 0:
            indices = list(range(trainer.devices))
        elif launched:
            indices = list(range(launched.local_size))
        else:  # A torchrun that starts a single process asks for one rank.
            indices = [0] if dist.is_torchelastic_launched() else list(range(available))
        if device_type == "cuda" and max(indices) >= available:
            problem = f"trainer.devices needs GPU {max(indices)}, but {available} GPU(s) are visible."
            advice = " Each rank must see all its node's GPUs: ask srun for --gpus-per-node."
            raise NemoLiteError(problem + advice if launched else problem)
        gpus = indices if device_type == "cuda" else []
        runtime = Runtime.resolve(settings, device_type, gpus)
        if limit and all(torch.cuda.get_device_capability(gpu) >= _BLACKWELL for gpu in gpus):
            os.environ.pop(_CONNECTIONS, None)  # Neither Blackwell nor a CPU needs the limit.
            limit = {}

        if launched is None and trainer.num_nodes > 1:
            raise NemoLiteError(
                f"trainer.num_nodes={trainer.num_nodes} needs torchrun or srun to start the ranks."
            )
        if launched and (len(indices) != launched.local_size or trainer.num_nodes not in (1, launched.nodes)):
            raise NemoLiteError(
                f"The launcher started {launched.local_size} rank(s) on each of {launched.nodes} node(s), "
                f"but trainer.devices={trainer.devices} and trainer.num_nodes={trainer.num_nodes}."
            )
        layout = Layout.resolve(settings.parallel, launched.world_size if launched else len(indices))
        RankGrid.build(layout, settings.parallel.order, settings.parallel.groups)
        layout.length_multiple(settings.precision, settings.data.pad_seq_length_to_mult)
        devices = [
            torch.device("cpu") if device_type == "cpu" else torch.device("cuda", index) for index in indices
        ]
        return cls(runtime, layout, devices, launched, limit)

    @property
    def shares_gpus(self) -> bool:
        return self.runtime.device_type == "cuda" and len(set(self.devices)) < len(self.devices)


def connection_limit(parallel: ParallelSettings) -> dict[str, str]:
    """The variable that Megatron requires for TP and CP before Blackwell, unless the user has set it.

    With one connection, a collective that is queued before a product starts first, and so overlaps it.
    """
    return {_CONNECTIONS: "1"} if parallel.tp * parallel.cp > 1 and _CONNECTIONS not in os.environ else {}
