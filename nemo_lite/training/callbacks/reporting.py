"""The callbacks that report on a run: `metrics.jsonl` and the progress bar."""

import json
import time
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from rich import progress
from rich.table import Column

from nemo_lite.support import console
from nemo_lite.support.errors import Preempted
from nemo_lite.training.lightning_private import current_metrics


class MetricsFile(Callback):
    """It must come after the user's callbacks, as it also writes what they log."""

    def __init__(self, path: Path, monitor: str | None) -> None:
        self._path, self._monitor = path, monitor
        self._last_step: dict[str, float] = {}

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self._last_step = outputs["metrics"]
        of_callbacks = {
            name: value for name, value in current_metrics(trainer).items() if name in module.newly_logged
        }
        module.newly_logged.clear()
        self._append(trainer, _merged(self._last_step, of_callbacks))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if metrics := _merged({}, current_metrics(trainer)):
            self._append(trainer, metrics)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # The signal's error is raised before Lightning has logged the last step.
        if isinstance(exception, Preempted) and trainer.training and self._last_step:
            for logger in trainer.loggers:
                logger.log_metrics(self._last_step, step=trainer.global_step)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            if trainer.num_sanity_val_batches != trainer.num_val_batches or trainer.global_step > 0:
                return
            for logger in trainer.loggers:  # Lightning logs nothing from before the first step.
                logger.log_metrics(module.evaluation_metrics, step=0)
        # A callback may also have put the monitored value straight into `callback_metrics`.
        monitored = {name: value for name, value in trainer.callback_metrics.items() if name == self._monitor}
        self._report(trainer, _merged(module.evaluation_metrics, current_metrics(trainer) | monitored))

    def on_test_end(self, trainer: Trainer, module: Any) -> None:
        self._report(trainer, _merged(module.evaluation_metrics, current_metrics(trainer)))

    def _report(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._append(trainer, metrics)
        console.info(f"Step {trainer.global_step}: {console.describe(metrics)}")

    def _append(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.is_global_zero:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": trainer.global_step, **metrics}) + "\n")


def _merged(ours: dict[str, float], logged: dict[str, Any]) -> dict[str, float]:
    """Lightning holds the module's metrics too, but rounded to fp32."""
    added = {name: value for name, value in logged.items() if name not in ours and name != "step"}
    return {name: float(value) for name, value in (ours | added).items()}


class Progress(Callback):
    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._bar: progress.Progress | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._first_step, self._started, self._printed = trainer.global_step, time.monotonic(), 0.0
        if trainer.is_global_zero and console.out.is_terminal:
            # Unlike the default column, a plain one lets a long line wrap.
            text = progress.TextColumn("{task.description}", markup=False, table_column=Column())
            columns = progress.BarColumn(bar_width=12), text
            self._bar = progress.Progress(*columns, console=console.out, refresh_per_second=2)
            self._task = self._bar.add_task(
                "Starting", total=self._total_steps, completed=trainer.global_step
            )
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        step, now, metrics = trainer.global_step, time.monotonic(), outputs["metrics"]
        left = round((now - self._started) / (step - self._first_step) * (self._total_steps - step))
        names = [name for name in module.prepared.settings.task.spec.metrics if name in metrics][:1]
        lead = "reward" if "reward" in names else "loss"  # GRPO's loss stays near 0, however well it learns.
        names = ["completions/mean_length"] if lead == "reward" else names
        shown = {name: metrics[name] for name in (*names, "lr", "grad_norm")}
        line = (
            f"Step {step}/{self._total_steps}: {lead} {metrics[lead]:.4f}, {console.describe(shown)}, "
            f"{metrics['tokens_per_s']:,.0f} tokens/s, "
            f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
        )
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=line)
        elif now - self._printed >= console.SECONDS_BETWEEN_LINES or step == self._total_steps:
            console.info(line)
            self._printed = now

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


class ScoringProgress(Callback):
    """The progress bar of `predict` and `evaluate`."""

    def on_predict_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._start(int(trainer.num_predict_batches[0]))

    def on_test_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._start(int(trainer.num_test_batches[0]))

    def on_predict_batch_end(self, *_: Any) -> None:
        next(self._ticks, None)

    def on_test_batch_end(self, *_: Any) -> None:
        next(self._ticks, None)

    def _start(self, total: int) -> None:
        self._ticks = iter(console.track(range(total), total, "Scoring"))
        next(self._ticks)
