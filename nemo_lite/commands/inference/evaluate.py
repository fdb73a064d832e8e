"""`evaluate`: a task's metrics on `data.test`, in any layout, with no training."""

import datetime
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from nemo_lite.commands.coordinator import Coordinator
from nemo_lite.commands.inference.predictions import write_metrics
from nemo_lite.commands.inference.trained_model import open_reference_of
from nemo_lite.config.schema import Settings
from nemo_lite.config.unused_keys import is_given
from nemo_lite.data.prepare import prepare_evaluation
from nemo_lite.engine.trained_model import open_trained
from nemo_lite.hf.source import ModelSource
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.provenance import Provenance
from nemo_lite.training.scoring import Functions


def launch(config: DictConfig, settings: Settings, rewards: Sequence[Callable[..., Any]] = ()) -> None:
    if settings.trainer.limit_test_batches == 0:
        raise NemoLiteError("trainer.limit_test_batches=0 leaves nothing to evaluate.")
    settings, source = open_trained(_sampling_as_in_predict(settings))
    _check_head(settings, source)
    with Coordinator.start(settings) as ranks:
        folder = ranks.choose_folder(config, settings.output_dir, "evaluate")
        ranks.once(folder.check_unused)
        hardware, today = ranks.hardware, ranks.once(datetime.date.today)
        with ranks.without_timeout():
            prepared = PreparedRun.prepare(
                settings, today, hardware.layout, source, prepare_evaluation, functions=Functions(rewards)
            )
            if prepared.task.needs_reference:
                prepared = replace(prepared, reference_source=open_reference_of(source, settings))
            prepared.report()
            # The weights are fetched once a node, and checked, before any rank starts.
            _ = prepared.scoring, prepared.weights, prepared.reference_weights
            _ = prepared.teacher and prepared.teacher.weights
        ranks.check_same_inputs(settings, Provenance(prepared, hardware.runtime).fingerprints)
        ranks.once(lambda: ranks.lock(folder))
        ranks.once(folder.check_unused)

        metrics = ranks.run("nemo_lite.commands.inference.on_ranks:test", prepared, hardware, folder.path)
        if not math.isfinite(metrics.get("test_loss", 0)):
            models = "the model and of its reference" if prepared.task.needs_reference else "the model"
            raise NemoLiteError(
                f"The loss is not finite, so there are no metrics. Check the weights of {models}."
            )
        ranks.once(lambda: write_metrics(folder, metrics))
        ranks.once(lambda: folder.write_config(_as_it_ran(config, settings)))
        console.info(f"The metrics are in {folder.metrics}")


def _sampling_as_in_predict(settings: Settings) -> Settings:
    """No rows are trained here, so `generate.samples` and `.temperature` apply to the test."""
    generate, keys = settings.generate, ("samples", "temperature")
    if generate.val_temperature and any(is_given(settings, f"generate.{key}") for key in keys):
        raise NemoLiteError("Set generate.samples and .temperature, or their val_ forms, but not both.")
    if generate.val_temperature or not any(map(generate.is_given, keys)):
        return settings
    update = {"val_samples": generate.samples, "val_temperature": generate.temperature}
    return settings.model_copy(update={"generate": generate.model_copy(update=update)})


def _as_it_ran(config: DictConfig, settings: Settings) -> Any:
    """In a saved config every value counts as given, so it must not show GRPO's defaults for training."""
    if settings.generate.val_temperature or not settings.task.generates:
        return config
    return OmegaConf.merge(config, {"generate": {"samples": 1, "temperature": 0.0}})


def _check_head(settings: Settings, source: ModelSource) -> None:
    task, name = f"task={settings.task.name}", settings.model.path
    if settings.task.spec.has_head and source.head_size is None:
        raise NemoLiteError(
            f"{task} scores the rows with a trained head, and {name} has none. "
            f"Name the hf/ folder of a run with {task}."
        )
    if not settings.task.spec.has_head and source.head_size is not None:
        raise NemoLiteError(f"{task} would ignore the head of {name}. Set task=seq_cls or task=reward.")
