"""One rank's part of `evaluate`, and of `predict` with a head: a pass over `data.test` in any layout."""

from pathlib import Path
from typing import Any

import lightning
import torch

from nemo_lite.launch.hardware import Hardware
from nemo_lite.training.callbacks.replies import ReplyFiles
from nemo_lite.training.callbacks.reporting import ScoringProgress
from nemo_lite.training.datamodule import DataModule
from nemo_lite.training.module import GPTModule
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.strategy import strategy_of
from nemo_lite.training.trainer import batch_limit, build_trainer


def test(prepared: PreparedRun, hardware: Hardware, folder: Path) -> dict[str, float]:
    settings, module = prepared.settings, GPTModule(prepared)
    rows = len(prepared.data.train)  # In an evaluation, these are the rows of data.test.
    limit = batch_limit(settings.trainer.limit_test_batches, rows, settings)
    # The reference model also scores every step that the Trainer could train on, so that is only one.
    trainer = _trainer(prepared, hardware, ReplyFiles(folder, None), limit_test_batches=limit, max_steps=1)
    trainer.test(module, datamodule=DataModule(prepared), verbose=False)
    strategy_of(trainer).close()
    return module.evaluation_metrics


def predict(
    prepared: PreparedRun, hardware: Hardware, has_labels: bool
) -> tuple[torch.Tensor, dict[str, float]]:
    """Return the head's outputs for all examples, and the metrics."""
    module, trainer = GPTModule(prepared), _trainer(prepared, hardware)
    parts: Any = trainer.predict(module, datamodule=DataModule(prepared))
    strategy_of(trainer).check_collectives()
    metrics = module.evaluate(parts, "test") if has_labels else {}
    strategy_of(trainer).close()
    return torch.cat([part.outputs for part in parts]), metrics


def _trainer(
    prepared: PreparedRun, hardware: Hardware, *own: lightning.Callback, **arguments: Any
) -> lightning.Trainer:
    callbacks = [ScoringProgress()] if prepared.settings.trainer.enable_progress_bar else []
    return build_trainer(prepared.settings, hardware, callbacks=[*callbacks, *own], **arguments)
