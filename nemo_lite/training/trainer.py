"""A `lightning.Trainer` on ranks that are running already."""

import signal
from typing import Any

import lightning
import torch.distributed as dist
from lightning.fabric.plugins.environments import ClusterEnvironment
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from nemo_lite.config.schema import Settings
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.placement import Placement
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.strategy import MegatronStrategy


class RunningRanks(ClusterEnvironment):
    """Lightning starts nothing, and guesses nothing from SLURM's or MPI's variables."""

    creates_processes_externally, main_address, main_port = True, "", 0

    def __init__(self, local_size: int) -> None:
        self._local_size, self._rank, self._world_size = local_size, dist.get_rank(), dist.get_world_size()

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._world_size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        placement = Placement.from_launcher()
        return placement.local_rank if placement else 0

    def node_rank(self) -> int:
        return self._rank // self._local_size

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass


class _NoSigtermHandler(_SignalConnector):
    """Lightning's would start a collective at whatever moment the signal comes, and then exit with 0."""

    def register_signal_handlers(self) -> None:
        self._original_handlers = {signal.SIGINT: signal.getsignal(signal.SIGINT)}  # a Ctrl-C changes it


def build_trainer(settings: Settings, hardware: Hardware, **arguments: Any) -> lightning.Trainer:
    ranks = RunningRanks(len(hardware.devices))
    strategy = MegatronStrategy(settings, parallel_devices=hardware.devices, cluster_environment=ranks)
    defaults: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    try:
        trainer = lightning.Trainer(
            strategy=strategy,
            accelerator=hardware.runtime.device_type,
            devices=1,  # the strategy's list wins, and may name a GPU twice
            num_nodes=ranks.world_size() // len(hardware.devices),
            enable_autolog_hparams=False,
            **defaults | arguments,
        )
    except MisconfigurationException as error:
        raise NemoLiteError(f"Lightning refuses a trainer.* value or a callback: {error}") from None
    trainer._signal_connector = _NoSigtermHandler(trainer)
    # That handler's other half waits for the device before every step, and swallows a time-out.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
