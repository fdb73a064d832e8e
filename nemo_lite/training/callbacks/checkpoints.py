"""The callback that decides when a run saves, which checkpoints it keeps, and when a signal ends it."""

import math
import shutil
import signal
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from nemo_lite.checkpoint.direction import best_direction, took_worst_for_best
from nemo_lite.checkpoint.manifest import is_whole
from nemo_lite.checkpoint.run_folder import RunFolder, save_periods
from nemo_lite.config.schema import CheckpointSettings
from nemo_lite.config.task_specs import TaskSpec
from nemo_lite.launch.signals import StopRequest, restore_handlers
from nemo_lite.parallel.collectives import on_first_rank
from nemo_lite.support import console, files
from nemo_lite.support.errors import NemoLiteError, Preempted
from nemo_lite.training.lightning_private import validate_before_training, validation_follows
from nemo_lite.training.state import refuse_lost_edits
from nemo_lite.training.strategy import strategy_of


class Checkpoints(Checkpoint):
    """A step is saved after its validation, so that a resumed run repeats nothing and skips nothing."""

    def __init__(
        self,
        settings: CheckpointSettings,
        task: TaskSpec,
        folder: RunFolder,
        resumed: Path | None,
        stop: StopRequest,
    ) -> None:
        self._settings, self._folder, self._resumed, self._stop = settings, folder, resumed, stop
        self._task, self._direction = task, best_direction(settings.monitor, settings.mode, task)
        if settings.monitor and settings.mode == "auto" and not task.direction(settings.monitor):
            best = "lowest" if self._direction == "min" else "highest"
            console.info(
                f"{settings.monitor} is not one of the task's metrics. Going by its name, the {best} value "
                "counts as the best. checkpoint.mode overrides that."
            )
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._is_validating = False
        self.best_step: int | None = None
        self._best_value = math.inf  # A metric for which higher is better is negated.

    def state_dict(self) -> dict[str, Any]:
        return {"best_step": self.best_step, "best_value": self._best_value, "direction": self._direction}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_step, self._best_value = state["best_step"], state["best_value"]
        if took_worst_for_best(state, self._settings.monitor, self._settings.mode, self._task):
            console.warn(
                f"The run so far took the worst {self._settings.monitor} for the best. "
                "The search for the best starts again."
            )
            self.best_step, self._best_value = None, math.inf

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        # Each job gets the whole time limit. With the time used so far, it would stop after one step.
        checkpoint["callbacks"].pop("Timer", None)
        checkpoint["stopped_early_of"] = trainer.max_steps if stopped_early(trainer) else None
        checkpoint["owes_validation"] = self._is_validating  # A reward failed in it.

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_step = checkpoint["global_step"]
        trainer.should_stop = checkpoint.get("stopped_early_of") == trainer.max_steps
        if checkpoint.get("owes_validation") and trainer.state.fn == "fit":
            validate_before_training(trainer)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for stopper in trainer.early_stopping_callbacks:  # The run may have been given more steps.
            stopper.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self._saved_at = time.monotonic()
        self.copy_earlier_best(trainer)

    def on_train_batch_start(self, *_: Any) -> None:
        self._stop.deferred = True
        restore_handlers()

    def on_validation_start(self, *_: Any) -> None:
        self._is_validating = True
        restore_handlers()

    def on_sanity_check_end(self, trainer: Trainer, module: Any) -> None:
        # A short sanity check may not reach the source of a metric such as val_loss/SOURCE.
        if "/" not in str(self._settings.monitor) or trainer.num_sanity_val_steps == math.inf:
            self._monitored(module)  # This refuses a misspelt name before the first step.

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step == 1:  # Every save checks this too, but by then there is more to lose.
            refuse_lost_edits(module.engine)
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Lightning then validates, also in the middle of an epoch.
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        if not validation_follows(trainer):
            self._after_step(trainer, is_best=False)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._is_validating = False
        if trainer.sanity_checking:
            return
        is_best = (value := trainer.strategy.broadcast(self._monitored(module))) < self._best_value
        if is_best:
            self.best_step, self._best_value = trainer.global_step, value
        self._after_step(trainer, is_best)

    def _monitored(self, module: Any) -> float:
        name = self._settings.monitor
        if name is None:
            return math.inf
        metrics = module.trainer.callback_metrics | module.evaluation_metrics
        # val_pearson is missing while all scores are the same, and that is no mistake in its name.
        if name not in metrics and name.replace("val_pearson", "val_loss") not in metrics:
            known = ", ".join(module.evaluation_metrics)
            raise NemoLiteError(f"checkpoint.monitor={name} is not a validation metric. These are: {known}.")
        return float(metrics.get(name, math.nan)) * (1 if self._direction == "min" else -1)

    def _after_step(self, trainer: Trainer, is_best: bool) -> None:
        settings, step = self._settings, trainer.global_step
        strategy_of(trainer).checkpoint_io.wait(only_if_done=True)
        is_time_here = (time.monotonic() - self._saved_at) / 60 >= (settings.every_minutes or math.inf)
        signal_number, is_time = _max_over_ranks(trainer, self._stop.number, is_time_here)
        periods = save_periods(settings, int(trainer.num_training_batches))
        is_due = is_best or is_time or any(step % period == 0 for period in periods)
        if signal_number or (is_due and step < trainer.max_steps):  # `fit` saves the last step itself.
            self.save(trainer)
        if signal_number:
            self.stop_if_asked(trainer)

    def stop_if_asked(self, trainer: Trainer) -> None:
        """Wait for this step's save, and then end the run if a signal has come to any rank."""
        strategy_of(trainer).checkpoint_io.wait()
        (number,) = _max_over_ranks(trainer, self._stop.number)
        if number:
            saved = self.way_on("resume=auto goes on from its checkpoint")
            outcome = saved if self._settings.keep_last else "nothing is saved, as checkpoint.keep_last is 0"
            name = signal.Signals(number).name
            raise Preempted(f"{name} stopped the run after step {trainer.global_step}; {outcome}.", number)

    def way_on(self, by_resuming: str) -> str:
        """What a message advises once a step is saved."""
        only_export = "`nemo-lite export` makes a model of its checkpoint, which holds only weights"
        return only_export if self._settings.weights_only else by_resuming

    def save(self, trainer: Trainer, even_if_off: bool = False) -> None:
        step, best = trainer.global_step, self.best_step
        path = self._folder.checkpoint(step)
        is_stored = step == self._saved_step and trainer.strategy.broadcast(path.exists())
        if (self._settings.keep_last or even_if_off) and not is_stored:
            module: Any = trainer.lightning_module
            # A model that has diverged must not push out the checkpoints from before it did.
            keeps_all = module.has_diverged() or even_if_off
            prune = (lambda: None) if keeps_all else lambda: self._prune(step, best)
            trainer.save_checkpoint(path, weights_only=False, storage_options={"when_saved": prune})
            self._saved_step, self._saved_at = step, time.monotonic()

    def _prune(self, step: int, best: int | None) -> None:
        for path in self._folder.checkpoints():
            if not is_whole(path, read_tensors=False):
                self._folder.set_aside(path)
        for path in self._folder.checkpoints()[self._settings.keep_last :]:
            if path != self._folder.checkpoint(best or step):
                files.remove_folder(path)

    def copy_earlier_best(self, trainer: Trainer) -> None:
        """A run that goes on in a new folder needs the best checkpoint so far."""
        resumed, self._resumed = self._resumed, None
        if resumed is None or self.best_step is None:
            return
        best = self._folder.checkpoint(self.best_step)
        earlier = resumed.with_name(best.name)

        def copy() -> bool:
            if is_whole(best):
                return True
            if can_copy := is_whole(earlier):
                with files.whole_folder(best) as draft:
                    shutil.copytree(earlier, draft, dirs_exist_ok=True)
            return can_copy

        if not on_first_rank(copy, strategy_of(trainer).groups.control):
            console.warn(
                f"The best checkpoint so far, {earlier}, is gone or damaged. "
                "The search for the best starts again."
            )
            self.best_step, self._best_value = None, math.inf


def stopped_early(trainer: Trainer) -> bool:
    return any(
        stopper.stopping_reason != EarlyStoppingReason.NOT_STOPPED
        for stopper in trainer.early_stopping_callbacks
    )


def _max_over_ranks(trainer: Trainer, *values: int) -> list[int]:
    """The ranks' clocks and signals differ, yet all must take the same decision."""
    votes = torch.tensor(values, dtype=torch.int)
    dist.all_reduce(votes, dist.ReduceOp.MAX, strategy_of(trainer).groups.control)
    return votes.tolist()
