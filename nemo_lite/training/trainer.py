"""A `lightning.Trainer` on ranks that are running already."""

from typing import Any

import lightning
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from nemo_lite.batching.order import RowOrder
from nemo_lite.config.schema import Settings
from nemo_lite.launch.hardware import Hardware
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.lightning_private import disable_sigterm_handling
from nemo_lite.training.strategy import MegatronStrategy


class RunningRanks(LightningEnvironment):
    """Lightning starts nothing, and guesses nothing from SLURM's or MPI's variables."""

    creates_processes_externally = True

    def __init__(self, ranks_per_node: int) -> None:
        super().__init__()
        self._node, self._rank_on_node = divmod(dist.get_rank(), ranks_per_node)

    def local_rank(self) -> int:
        return self._rank_on_node

    def node_rank(self) -> int:
        return self._node

    def teardown(self) -> None:
        """Lightning's would remove the launcher's WORLD_SIZE from the environment."""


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
            devices=1,  # The strategy's list of devices, which may name a GPU twice, overrides this.
            num_nodes=dist.get_world_size() // len(hardware.devices),
            enable_autolog_hparams=False,
            **defaults | arguments,
        )
    except MisconfigurationException as error:
        raise NemoLiteError(f"Lightning refuses a trainer.* value or a callback: {error}") from None
    disable_sigterm_handling(trainer)
    return trainer


def batch_limit(limit: float | None, rows: int, settings: Settings) -> int | None:
    """A fraction, such as 0.1, always covers at least one batch. Lightning would refuse a smaller one."""
    if isinstance(limit, float) and 0 < limit <= 1:
        return max(int(limit * RowOrder(rows, settings.data.global_batch_size).steps_per_epoch), 1)
    return None if limit is None else int(limit)
