"""`predict` with a classifier or a reward model: the scores of each row of `data.test`, in any layout."""

import datetime
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.coordinator import Coordinator
from nemo_lite.commands.inference.predictions import best_of, exact_match_metric, write_predictions
from nemo_lite.config.schema import Settings
from nemo_lite.data.candidates import Candidates, prepare_candidates
from nemo_lite.data.prediction import PredictionData, prepare_prediction
from nemo_lite.data.prepare import PreparedData
from nemo_lite.data.prompts import is_exact_match
from nemo_lite.hf.any_model.choice import choose_layers
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import TokenizerChanges
from nemo_lite.launch.hardware import Hardware
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import build_prediction_task
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.provenance import Provenance

_PREDICT = "nemo_lite.commands.inference.on_ranks:predict"
_ROWS_AT_ONCE = 1024  # This bounds the memory, as each score of each class becomes a Python object.
_NO_ANSWER: dict[str, Any] = {
    "prediction": None,
    "left_out": "left out for having no candidate with an answer",
}


def launch(config: DictConfig, settings: Settings, source: ModelSource) -> None:
    with Coordinator.start(settings) as ranks:
        folder = ranks.choose_folder(config, settings.output_dir, "predict")
        ranks.once(folder.check_unused)
        candidates, hardware, today = None, ranks.hardware, ranks.once(datetime.date.today)
        with ranks.without_timeout():
            if settings.data.columns.get("candidates"):
                scratch = Path(ranks.held.enter_context(tempfile.TemporaryDirectory()))
                candidates = prepare_candidates(settings, source, today, scratch)
            data = candidates.scored if candidates else prepare_prediction(settings, source, today)
            prepared = _prepare(settings, source, data, hardware, today)
        ranks.check_same_inputs(settings, Provenance(prepared, hardware.runtime).fingerprints)
        ranks.once(lambda: ranks.lock(folder))
        ranks.once(folder.check_unused)

        outputs, metrics = ranks.run(_PREDICT, prepared, hardware, data.has_labels)
        if not (is_finite := outputs.flatten(1).isfinite().all(1)).all():
            row = data.rows[data.examples.source_rows[int(is_finite.int().argmin())]]
            raise NemoLiteError(f"{row.place}: the model's scores are not finite. Check its weights.")
        scored = _scored_rows(prepared, data, outputs)
        if candidates is None:
            ranks.once(lambda: write_predictions(folder, data.rows, scored, metrics))
        else:
            ranks.once(
                lambda: _write_best_candidates(folder, candidates, scored, settings.generate.min_reward)
            )
        ranks.once(lambda: folder.write_config(config))


def _prepare(
    settings: Settings, source: ModelSource, data: PredictionData, hardware: Hardware, today: datetime.date
) -> PreparedRun:
    settings, architecture = choose_layers(settings, source)
    architecture.check_layout(hardware.layout)
    if settings.task.name not in ("sft", data.task):  # The config says sft when no task is set.
        raise NemoLiteError(f"task={settings.task.name}, but {source.name} is a model of task={data.task}.")
    for_scoring = PreparedData(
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
    prepared = PreparedRun(settings, source, architecture, for_scoring, task, today)
    prepared.report()
    _ = prepared.weights  # They are fetched once a node, and checked, before any rank starts.
    return prepared


def _scored_rows(
    prepared: PreparedRun, data: PredictionData, outputs: torch.Tensor
) -> Iterator[dict[str, Any]]:
    """The examples are in the rows' order, so the two are read side by side."""
    predictions = (each for part in outputs.split(_ROWS_AT_ONCE) for each in prepared.task.predict(part))
    for index in range(len(data.rows)):
        if index in data.left_out:
            yield {"prediction": None, "scores": None, "left_out": data.left_out[index]}
        else:
            yield next(predictions)


def _write_best_candidates(
    folder: RunFolder, candidates: Candidates, scored: Iterator[dict[str, Any]], least: float | None
) -> None:
    added: list[dict[str, Any]] = []
    matches: list[float] = []
    for texts, messages, reasons, answer in candidates.of_rows:
        results = [next(scored) if message else _NO_ANSWER for message in messages]
        rewards = [result["prediction"] for result in results]
        if all(reward is None for reward in rewards):
            reason = results[0]["left_out"] if results else "left out for having no candidate"
            added.append({"prediction": None, "scores": None, "best": None, "left_out": reason})
            continue
        best = best_of(rewards, reasons, least)
        text = None if best is None else texts[best]
        added.append({"prediction": text, "scores": rewards, "best": text})
        if answer is not None and best is not None and (message := messages[best]):
            matches.append(is_exact_match(message, answer))
    write_predictions(folder, candidates.rows, added, exact_match_metric(matches, len(added)), ("best",))
