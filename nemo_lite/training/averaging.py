"""Lightning's `WeightAveraging`, over the optimizer's shards in place of a copy of the model."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import WeightAveraging

from nemo_lite.engine.average import WeightAverage
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.lightning_private import averaging_options


def shard_averaging(callback: WeightAveraging) -> None:
    """Replace Lightning's hooks in the callback's class. A user's subclass keeps those that it overrides."""
    options = averaging_options(callback)
    if unknown := options.keys() - {"device", "avg_fn", "multi_avg_fn"}:
        raise NemoLiteError(f"{type(callback).__name__} has no argument {', '.join(sorted(unknown))}.")
    if options.get("avg_fn") and options.get("multi_avg_fn"):
        raise NemoLiteError(f"{type(callback).__name__} takes avg_fn or multi_avg_fn, not both.")
    if (function := options.get("avg_fn") or options.get("multi_avg_fn")) and not callable(function):
        raise NemoLiteError(f"{type(callback).__name__} averages with a function, and {function!r} is none.")
    if not isinstance(callback, _ShardedAveraging):
        kind = type(callback)
        bases = (_ShardedAveraging,) if kind is WeightAveraging else (kind, _ShardedAveraging)
        callback.__class__ = type(kind.__name__, bases, {"__qualname__": kind.__qualname__})


class _ShardedAveraging(WeightAveraging):
    """The module holds the average, and saves and loads it with the weights."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        """Lightning's would copy the model. The average needs the optimizer, which comes later."""

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        module.average = WeightAverage(module.engine.optimizer, **averaging_options(self))

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        step = trainer.global_step
        if self.should_update(step_idx=step - 1):
            module.average.update()
        # An epoch's update comes before its validation and its checkpoint, so that both hold it.
        ends_epoch = step % trainer.num_training_batches == 0 or step == trainer.max_steps
        if ends_epoch and self.should_update(epoch_idx=trainer.current_epoch):
            module.average.update()

    def on_validation_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn == "fit":
            module.average.use(True)

    def on_validation_epoch_end(self, *_: Any) -> None:
        """The module takes the average out, once it has written its replies."""

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        module.average.use(True)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        module.average.use(True)  # A run that resumes at its last step has no `on_train_end`.
        if module.average.updates == 0:
            console.warn(
                f"{type(self).__name__} never updated its average, so the model has the last step's weights."
            )

    def on_save_checkpoint(self, *_: Any) -> None:
        """Lightning's versions of these three hooks use its copy of the model."""

    def on_load_checkpoint(self, *_: Any) -> None:
        pass

    def on_train_epoch_end(self, *_: Any) -> None:
        pass
