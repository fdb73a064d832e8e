"""Most of Lightning's own callbacks work on a sharded model. The others are adapted or refused here."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning import Callback, Trainer
from lightning.pytorch import callbacks

from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.averaging import shard_averaging
from nemo_lite.training.lightning_private import fix_spike_detection_loading

_FREEZE_INSTEAD = (
    "the optimizer's state is laid out before the first step, so no weight can be unfrozen later. "
    "To freeze weights for the whole run, set model.freeze"
)
# A subclass comes before its base, so that it is refused by its own name.
_REFUSED: dict[type, str] = {
    callbacks.BackboneFinetuning: _FREEZE_INSTEAD,
    callbacks.BaseFinetuning: _FREEZE_INSTEAD,
    callbacks.BatchSizeFinder: "a batch is a whole optimizer step. `nemo-lite plan` finds what fits a GPU",
    callbacks.GradientAccumulationScheduler: "a batch is a whole optimizer step. Set data.global_batch_size",
    callbacks.LearningRateFinder: "it replaces the schedule and rewinds the run. Sweep optim.lr with -m",
    callbacks.ModelPruning: "it replaces parameters that live in Megatron's buffers, and sees only shards",
    callbacks.StochasticWeightAveraging: "it copies the model and replaces the schedule. Use WeightAveraging",
}
_WAIT_FOR_FAILURES = timedelta(seconds=10)


def adapt_shipped_callbacks(trainer: Any) -> None:
    """Call this before any callback's `setup`."""
    for callback in trainer.callbacks:
        _refuse_if_unsupported(callback)
        if isinstance(callback, callbacks.WeightAveraging):
            shard_averaging(callback)
        fix_spike_detection_loading(callback)
    if sum(isinstance(callback, callbacks.WeightAveraging) for callback in trainer.callbacks) > 1:
        raise NemoLiteError("A run has one average of its weights, so it takes only one WeightAveraging.")
    savers = [index for index, callback in enumerate(trainer.callbacks) if _saves_on_exception(callback)]
    if savers and not any(isinstance(callback, _BeforeSavingOnException) for callback in trainer.callbacks):
        trainer.callbacks.insert(savers[0], _BeforeSavingOnException())


def _refuse_if_unsupported(callback: Any) -> None:
    for kind, reason in _REFUSED.items():
        if isinstance(callback, kind):
            own_name = type(callback).__name__
            name = own_name if type(callback) is kind else f"{own_name}, a {kind.__name__},"
            raise NemoLiteError(f"The callback {name} cannot work here: {reason}.")


def _saves_on_exception(callback: Callback) -> bool:
    is_asked_to = isinstance(callback, callbacks.ModelCheckpoint) and callback.save_on_exception
    return is_asked_to or isinstance(callback, callbacks.OnExceptionCheckpoint)


class _BeforeSavingOnException(Callback):
    """A save needs every rank, so a rank that fails alone must not start one.

    Raising the exception here keeps it from the callbacks that would save.
    """

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if trainer.global_step == 0:  # There is nothing to lose yet, and perhaps no model.
            trainer.strategy.teardown()
            raise exception
        store = module.engine.groups.control.get_group_store()
        keys = [f"failed/{trainer.global_step}/{rank}" for rank in range(trainer.world_size)]
        store.set(keys[trainer.global_rank], "")
        try:
            store.wait(keys, _WAIT_FOR_FAILURES)
        except (dist.DistError, RuntimeError):
            console.error(
                f"Rank {trainer.global_rank} failed alone, so no checkpoint is saved on this exception."
            )
            raise exception from None
