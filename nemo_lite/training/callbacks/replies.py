"""The callback that writes what the model wrote: `rollouts/` in training, and `replies/` in validation."""

import json
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from nemo_lite.support import files

_REPLIES_KEPT = 16
_SHOWN = ("row", "prompt", "completion", "finish_reason", "reward")


class ReplyFiles(Callback):
    def __init__(self, folder: Path, every_n_steps: int | None) -> None:
        self._folder, self._every_n_steps = folder, every_n_steps

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        step, period = trainer.global_step, self._every_n_steps
        if trainer.is_global_zero and period and (step == 1 or step % period == 0) and module.rollouts:
            self._write(f"rollouts/step-{step:06}.jsonl", module.rollouts, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._report("val", trainer, module)

    def on_test_end(self, trainer: Trainer, module: Any) -> None:
        self._report("test", trainer, module)

    def _report(self, split: str, trainer: Trainer, module: Any) -> None:
        if not (trainer.is_global_zero and module.replies):
            return
        step, key = trainer.global_step, f"{split}_replies"
        lines = self._write(f"replies/{split}-step-{step:06}.jsonl", module.replies[:_REPLIES_KEPT], module)
        table: list[Any] = [[line.get(name) for name in _SHOWN] for line in lines]
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_text(key, list(_SHOWN), table, step=step)
            elif isinstance(logger, TensorBoardLogger):
                # Indented text is a code block, so that TensorBoard shows a reply's markup as it is.
                text = "\n\n".join("\n".join(map("{}: {}".format, _SHOWN, row)) for row in table)
                logger.log_text(key, "    " + text.replace("\n", "\n    "), step)  # type: ignore[attr-defined]

    def _write(self, name: str, lines: list[dict[str, Any]], module: Any) -> list[dict[str, Any]]:
        decode = module.prepared.prompter.decode
        lines = [
            {"prompt": decode(line["prompt_ids"]), "completion": decode(line["completion_ids"])} | line
            for line in lines
        ]
        (path := self._folder / name).parent.mkdir(exist_ok=True)
        files.write_lines(path, (json.dumps(line) + "\n" for line in lines))
        return lines
