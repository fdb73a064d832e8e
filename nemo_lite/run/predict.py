"""`predict`: a head's scores for each row of `data.test`, in any layout."""

import datetime
import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.config.saved import as_yaml
from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import PredictionData, PreparedData, TokenizerChanges, prepare_prediction
from nemo_lite.families.architecture import Architecture
from nemo_lite.hf.source import ModelSource
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.run.train import choose_folder, supervising
from nemo_lite.support import console, files
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import build_prediction_task
from nemo_lite.training.prepared_run import PreparedRun

_OUR_COLUMNS = ("prediction", "scores", "left_out")
_ROWS_AT_ONCE = 1024  # as Python objects, of which a row has one for each class


@dataclass(frozen=True)
class _Scoring:
    """What every rank runs. It gives the head's outputs for all examples, and the metrics."""

    prepared: PreparedRun
    hardware: Hardware
    has_labels: bool

    def __call__(self) -> tuple[torch.Tensor, dict[str, float]]:
        from nemo_lite.callbacks.reporting import PredictionProgress
        from nemo_lite.training.datamodule import DataModule
        from nemo_lite.training.module import GPTModule
        from nemo_lite.training.strategy import strategy_of
        from nemo_lite.training.trainer import build_trainer

        settings, module = self.prepared.settings, GPTModule(self.prepared)
        callbacks = [PredictionProgress()] * settings.trainer.enable_progress_bar
        trainer = build_trainer(settings, self.hardware, callbacks=callbacks)
        parts: Any = trainer.predict(module, datamodule=DataModule(self.prepared))
        strategy_of(trainer).check_collectives()
        metrics = module.evaluate(parts, "test") if self.has_labels else {}
        strategy_of(trainer).close()
        return torch.cat([part.outputs for part in parts]), metrics


def launch(config: DictConfig, settings: Settings) -> None:
    hardware, timeout = Hardware.resolve(settings), settings.parallel.timeout
    with supervising(hardware, timeout) as once, ExitStack() as held:
        folder = choose_folder(config, settings, "predict", once)
        once(folder.check_unused)
        prepared, data = _prepare(settings, hardware)

        def claim() -> None:
            held.enter_context(folder.locked())
            folder.check_unused()  # again: another run may have taken it while the data was read

        once(claim)
        outputs, metrics = run_on_ranks(_Scoring(prepared, hardware, data.has_labels), hardware, timeout)
        if not (is_finite := outputs.flatten(1).isfinite().all(1)).all():
            row = data.rows[data.examples.source_rows[int(is_finite.int().argmin())]]
            raise NemoLiteError(f"{row.place}: the model's scores are not finite. Check its weights.")
        once(lambda: _write(folder, as_yaml(config), _lines(prepared, data, outputs), metrics))


def _prepare(settings: Settings, hardware: Hardware) -> tuple[PreparedRun, PredictionData]:
    source, today = ModelSource.open(settings.model), datetime.date.today()
    architecture = Architecture.read(source)
    hardware.layout.check_model(architecture)
    data = prepare_prediction(settings, source, today)
    if settings.task.name not in ("sft", data.task):  # sft is what the config says when it is not set
        raise NemoLiteError(f"task={settings.task.name}, but {source.name} is a model of task={data.task}.")
    architecture.check_length(int(data.examples.lengths.max()))
    prepared = PreparedData(
        train=data.examples,
        val=None,
        test=data.examples,
        max_length=data.max_length,
        label_space=data.label_space,
        tokenizer_changes=TokenizerChanges(None, (), None, None),
        notes=data.notes,
        warnings=data.warnings,
    )
    task = build_prediction_task(data.task, data.label_space)
    prepared = PreparedRun(settings, source, architecture, prepared, task, today)
    prepared.report()
    _ = prepared.weights  # fetched once a node, and checked, before any rank starts
    return prepared, data


def _lines(prepared: PreparedRun, data: PredictionData, outputs: torch.Tensor) -> Iterator[dict[str, Any]]:
    """The examples are in the rows' order, so the two are read side by side."""
    predictions = (each for part in outputs.split(_ROWS_AT_ONCE) for each in prepared.task.predict(part))
    renamed: dict[str, str] = {}
    for index, row in enumerate(data.rows):
        line = {}
        for name, value in row.original.items():
            free = name
            while free in _OUR_COLUMNS or (free != name and free in row.original):
                free = renamed[name] = f"input_{free}"
            line[free] = value
        if index in data.left_out:
            yield line | {"prediction": None, "scores": None, "left_out": data.left_out[index]}
        else:
            yield line | next(predictions)
    for name, free in renamed.items():
        console.info(f"The rows' own column {name} is kept as {free}.")


def _write(
    folder: RunFolder, config: str, lines: Iterator[dict[str, Any]], metrics: dict[str, float]
) -> None:
    path = folder.path / "predictions.jsonl"
    files.write_lines(path, (json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
    files.write_text(folder.path / "config.yaml", config)
    if metrics:
        files.write_text(folder.metrics, json.dumps(metrics) + "\n")
        console.info(console.describe(metrics))
    console.info(f"The predictions are in {path}")
