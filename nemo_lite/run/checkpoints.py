"""The callback that decides when a run saves, which checkpoints it keeps, and when a signal ends it."""

import math
import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from nemo_lite import console, files
from nemo_lite.config.schema import CheckpointSettings
from nemo_lite.errors import NemoLiteError, Preempted
from nemo_lite.parallel.collectives import on_first_rank
from nemo_lite.parallel.strategy import strategy_of
from nemo_lite.run.folder import RunFolder
from nemo_lite.run.signals import STOP_SIGNALS, handling

_LOWER_IS_BETTER = ("loss", "mse", "mae", "perplexity", "kl")


class Checkpoints(Checkpoint):
    """A step is saved after its validation, so that a resumed run repeats nothing and skips nothing."""

    def __init__(
        self, settings: CheckpointSettings, folder: RunFolder, total_steps: int, resumed: Path | None
    ) -> None:
        self._settings, self._folder, self._total_steps, self._resumed = (
            settings,
            folder,
            total_steps,
            resumed,
        )
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._signal, self._handlers = 0, ExitStack()
        self.best_step: int | None = None
        self._best_value = math.inf  # negated, where higher is better

    def state_dict(self) -> dict[str, Any]:
        return {"best_step": self.best_step, "best_value": self._best_value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_step, self._best_value = state["best_step"], state["best_value"]

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_step = checkpoint["global_step"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # This replaces Lightning's handler, which starts a collective at whatever moment the signal comes.
        self._handlers.enter_context(
            handling(STOP_SIGNALS, lambda number, _: setattr(self, "_signal", number))
        )
        self._saved_at = time.monotonic()
        self.adopt_best(trainer)

    def on_train_end(self, *_: Any) -> None:
        self._handlers.close()

    on_exception = on_train_end

    def on_sanity_check_end(self, trainer: Trainer, module: Any) -> None:
        self._monitored(module)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        loop = trainer.fit_loop
        if trainer.global_step == self._total_steps:
            trainer.should_stop = True  # Lightning then validates, also in the middle of an epoch
        if not loop.epoch_loop._should_check_val_fx(loop._data_fetcher):  # type: ignore[arg-type]
            self._after_step(trainer, is_best=False)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        is_best = (value := self._monitored(module)) < self._best_value
        if is_best:
            self.best_step, self._best_value = trainer.global_step, value
        self._after_step(trainer, is_best)

    def _monitored(self, module: Any) -> float:
        name, mode = self._settings.monitor, self._settings.mode
        if name is None:
            return math.inf
        metrics = module.trainer.callback_metrics | module.evaluation_metrics
        if name not in metrics and module.trainer.sanity_checking and name != "val_pearson":
            known = ", ".join(module.evaluation_metrics)
            raise NemoLiteError(f"checkpoint.monitor={name} is not a validation metric. These are: {known}.")
        lower_is_better = mode == "min" or (mode == "auto" and name.endswith(_LOWER_IS_BETTER))
        return float(metrics.get(name, math.nan)) * (1 if lower_is_better else -1)

    def _after_step(self, trainer: Trainer, is_best: bool) -> None:
        settings, step, strategy = self._settings, trainer.global_step, strategy_of(trainer)
        strategy.checkpoint_io.wait(only_if_done=True)
        minutes = (time.monotonic() - self._saved_at) / 60
        # Clocks and signals differ between ranks, so they vote.
        votes = torch.tensor([self._signal, minutes >= (settings.every_minutes or math.inf)], dtype=torch.int)
        dist.all_reduce(votes, dist.ReduceOp.MAX, strategy.groups.control)
        signal_number, is_time = votes.tolist()
        is_due = is_best or is_time or (settings.every_n_steps and step % settings.every_n_steps == 0)
        if signal_number or (is_due and step < self._total_steps):  # the last step's follows the export
            self.save(trainer)
        if signal_number:
            strategy.checkpoint_io.wait()
            outcome = (
                "resume=auto goes on from its checkpoint"
                if settings.keep_last
                else "checkpoint.keep_last is 0"
            )
            name = signal.Signals(signal_number).name
            raise Preempted(f"{name} stopped the run after step {step}; {outcome}.", signal_number)

    def save(self, trainer: Trainer) -> None:
        step, best = trainer.global_step, self.best_step
        path = self._folder.checkpoint(step)
        is_stored = step == self._saved_step and trainer.strategy.broadcast(path.exists())
        if self._settings.keep_last and not is_stored:
            trainer.save_checkpoint(
                path, weights_only=False, storage_options={"then": lambda: self._prune(step, best)}
            )
            self._saved_step, self._saved_at = step, time.monotonic()

    def _prune(self, step: int, best: int | None) -> None:
        found = self._folder.checkpoints()
        # One of a later step is what is left of a save that the resumed run passed over.
        kept = found[found.index(self._folder.checkpoint(step)) :][: self._settings.keep_last]
        for path in set(found) - {*kept, self._folder.checkpoint(best or step)}:
            files.remove_folder(path)
        for draft in self._folder.path.glob("checkpoints/.step-*"):
            shutil.rmtree(draft, ignore_errors=True)

    def adopt_best(self, trainer: Trainer) -> None:
        """A run that goes on in a new folder needs the best checkpoint so far."""
        resumed, self._resumed = self._resumed, None
        if resumed is None or self.best_step is None:
            return
        best = self._folder.checkpoint(self.best_step)
        earlier = resumed.with_name(best.name)

        def adopt() -> bool:
            if not best.exists() and earlier.is_dir():
                with files.whole_folder(best) as draft:
                    shutil.copytree(earlier, draft, dirs_exist_ok=True)
            return best.exists()

        if not on_first_rank(adopt, strategy_of(trainer).groups.control):
            console.warn(
                f"The best checkpoint so far, {earlier}, is gone. The search for the best starts again."
            )
            self.best_step, self._best_value = None, math.inf
