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


class MetricsFile(Callback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self._last_step = outputs["metrics"]
        self._append(trainer, self._last_step)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # The signal's error is raised before Lightning has logged the last step.
        if isinstance(exception, Preempted) and trainer.training:
            for logger in trainer.loggers:
                logger.log_metrics(self._last_step, step=trainer.global_step)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            if trainer.num_sanity_val_batches != trainer.num_val_batches or trainer.global_step > 0:
                return
            for logger in trainer.loggers:  # Lightning logs nothing from before the first step.
                logger.log_metrics(module.evaluation_metrics, step=0)
        self.on_test_end(trainer, module)

    def on_test_end(self, trainer: Trainer, module: Any) -> None:
        self._append(trainer, module.evaluation_metrics)
        console.info(f"Step {trainer.global_step}: {console.describe(module.evaluation_metrics)}")

    def _append(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.is_global_zero:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": trainer.global_step, **metrics}) + "\n")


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
        main_metric = [name for name in module.prepared.settings.task.spec.metrics if name in metrics][:1]
        shown = {name: metrics[name] for name in (*main_metric, "lr", "grad_norm")}
        line = (
            f"Step {step}/{self._total_steps}: loss {metrics['loss']:.4f}, {console.describe(shown)}, "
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
