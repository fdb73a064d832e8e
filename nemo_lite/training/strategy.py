"""The Lightning strategy: it owns the process groups, and leaves gradients and weights to Megatron."""

import atexit
import gc
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import lightning
import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from omegaconf import DictConfig

from nemo_lite.checkpoint.io import DistributedCheckpointIO
from nemo_lite.config.instantiate import instantiate
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import Settings
from nemo_lite.launch.hardware import connection_limit
from nemo_lite.launch.joining import init_default_group
from nemo_lite.parallel.all_reduce import AllReduce, PeerAllReduce, RoutedGroup
from nemo_lite.parallel.groups import GroupBuilder, ProcessGroups, build_groups, group_of
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.quiet import quiet_libraries
from nemo_lite.training.lightning_private import DDPStrategyWithoutIdleLauncher
from nemo_lite.training.shipped_callbacks import adapt_shipped_callbacks


class MegatronStrategy(DDPStrategyWithoutIdleLauncher):
    groups: ProcessGroups
    checkpoint_io: DistributedCheckpointIO

    def __init__(
        self,
        settings: Settings,
        pg_collection: ProcessGroupCollection | GroupBuilder | None = None,
        **placement: Any,
    ) -> None:
        parallel = self._parallel = settings.parallel
        super().__init__(timeout=parallel.timeout, **placement)
        self.checkpoint_io = DistributedCheckpointIO(settings.checkpoint.background)
        self._own_groups = pg_collection
        self._quiet = ExitStack()
        if isinstance(parallel.group_builder, dict):
            if pg_collection is not None:
                raise NemoLiteError("Give either parallel.group_builder or pg_collection, not both.")
            self._own_groups = instantiate("parallel.group_builder", parallel.group_builder, Callable)
        self._all_reduce: AllReduce | None = PeerAllReduce() if parallel.all_reduce == "custom" else None
        if isinstance(parallel.all_reduce, dict):
            self._all_reduce = instantiate("parallel.all_reduce", parallel.all_reduce, AllReduce)

    @classmethod
    def from_config(
        cls, config: DictConfig, pg_collection: ProcessGroupCollection | GroupBuilder | None = None
    ) -> "MegatronStrategy":
        """`pg_collection`: your own groups, or a function that makes them from the degrees on each rank."""
        settings = parse(config)
        if settings.trainer.accelerator != "cpu":
            os.environ.update(connection_limit(settings.parallel))
        return cls(settings, pg_collection)

    def setup_environment(self) -> None:
        """A user's own Trainer is spared Megatron's remarks too, until `teardown`."""
        self._quiet.enter_context(quiet_libraries(keep_lightning_log=True))
        module: Any = self.lightning_module
        adapt_shipped_callbacks(module.trainer)
        super().setup_environment()
        if hasattr(module, "build"):  # A callback's `setup`, which may freeze weights, precedes the module's.
            module.build()

    def setup_distributed(self) -> None:
        if hasattr(self, "groups"):
            return
        self.set_world_ranks()
        layout = Layout.resolve(self._parallel, self.world_size)
        backend = dist.get_default_backend_for_device(self.root_device)
        if not dist.is_initialized():
            self._join_ranks()
        if dist.get_world_size() != self.world_size:
            raise NemoLiteError(
                f"This process is in a group of {dist.get_world_size()} rank(s), "
                f"but the Trainer has {self.world_size}."
            )
        control, saving = (
            group_of(range(self.world_size), "gloo", self._parallel, use) for use in ("control", "saving")
        )
        self.checkpoint_io.group = saving  # A background save runs beside the steps, so it has its own group.
        own = self._own_groups(layout.degrees) if callable(self._own_groups) else self._own_groups
        self.groups = build_groups(layout, self._parallel, backend, control, own)
        if self._all_reduce is not None:
            collection = self.groups.collection
            self._all_reduce.setup(collection.tp, self.root_device)
            collection.tp = RoutedGroup(collection.tp, self._all_reduce)

    def _join_ranks(self) -> None:
        where: dict[str, Any] = {"store": dist.HashStore()}
        if self.world_size > 1:
            assert self.cluster_environment is not None
            os.environ["MASTER_ADDR"] = self.cluster_environment.main_address
            os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
            where = {}
        where |= {"rank": self.global_rank, "world_size": self.world_size}
        init_default_group(self.root_device, timeout=self._parallel.timeout, **where)
        atexit.register(_leave_ranks)

    def setup(self, trainer: Any) -> None:
        """This replaces DDPStrategy's setup, which would copy rank 0's weights over every shard."""
        refused = {
            "gradient_clip_val: set optim.clip_grad": bool(trainer.gradient_clip_val),
            "accumulate_grad_batches: set data.global_batch_size": trainer.accumulate_grad_batches != 1,
            "precision: set the config's precision": trainer.precision != "32-true",
            "limit_train_batches: set max_steps": trainer.limit_train_batches != 1.0
            and not trainer.fast_dev_run,
            "overfit_batches: use a small data.train": bool(trainer.overfit_batches),
        }
        for advice, applies in refused.items():
            if applies:
                raise NemoLiteError(f"MegatronStrategy does not take the Trainer's {advice}.")
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        # A full collection walks every object that the libraries made at import, and stalls a step for 0.3 s.
        gc.freeze()

    def teardown(self) -> None:
        """The weights stay on the device, in Megatron's buffers, for a test or an export."""
        self._quiet.close()
        gc.unfreeze()
        self.checkpoint_io.teardown()

    def check_collectives(self) -> None:
        if self._all_reduce is not None:
            self._all_reduce.check()

    def close(self) -> None:
        """Call this after a run's last step and its export."""
        if self._all_reduce is not None:
            console.info(self.groups.collection.tp.report())
            self._all_reduce.teardown()

    # Decisions and objects go over gloo, so they never wait for the device.

    def barrier(self, *_: Any, **__: Any) -> None:
        if hasattr(self, "groups"):
            dist.barrier(self.groups.control)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        objects = [obj]
        if hasattr(self, "groups"):
            dist.broadcast_object_list(objects, src, self.groups.control)
        return objects[0]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group in (None, dist.group.WORLD) and isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            group = self.groups.control
        return super().reduce(tensor, group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = torch.tensor(int(decision))
        dist.all_reduce(votes, group=self.groups.control)
        return bool(votes == self.world_size if all else votes)

    # A checkpoint is a folder that all ranks write, and the module's hooks fill and read it.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        pass

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning's would move offloaded state to the device."""


def strategy_of(trainer: lightning.Trainer) -> MegatronStrategy:
    if not isinstance(trainer.strategy, MegatronStrategy):
        raise NemoLiteError("The Trainer needs strategy=nemo_lite.MegatronStrategy.from_config(config).")
    return trainer.strategy


def _leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
