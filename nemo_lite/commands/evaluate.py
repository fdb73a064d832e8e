"""`evaluate`: a task's metrics on `data.test`, in any layout, with no training."""

import datetime
import math
from dataclasses import dataclass, replace

from omegaconf import DictConfig

from nemo_lite.commands.once import choose_folder, contents_of, supervising
from nemo_lite.commands.predictions import write_metrics
from nemo_lite.commands.trained_model import open_reference_of, open_trained
from nemo_lite.config.saved import as_yaml
from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import prepare_evaluation
from nemo_lite.hf.source import ModelSource
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.support import console, files
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun


@dataclass(frozen=True)
class _Evaluation:
    """What every rank runs."""

    prepared: PreparedRun
    hardware: Hardware

    def __call__(self) -> dict[str, float]:
        from nemo_lite.training.callbacks.reporting import ScoringProgress
        from nemo_lite.training.datamodule import DataModule
        from nemo_lite.training.module import GPTModule
        from nemo_lite.training.strategy import strategy_of
        from nemo_lite.training.trainer import batch_limit, build_trainer

        settings, module = self.prepared.settings, GPTModule(self.prepared)
        rows = len(self.prepared.data.train)  # For evaluation, these are the rows of data.test.
        trainer = build_trainer(
            settings,
            self.hardware,
            callbacks=[ScoringProgress()] if settings.trainer.enable_progress_bar else [],
            limit_test_batches=batch_limit(settings.trainer.limit_test_batches, rows, settings),
            max_steps=1,  # The reference model is scored on the steps that the Trainer could train on, too.
        )
        trainer.test(module, datamodule=DataModule(self.prepared), verbose=False)
        strategy_of(trainer).close()
        return module.evaluation_metrics


def launch(config: DictConfig, settings: Settings) -> None:
    if settings.trainer.limit_test_batches == 0:
        raise NemoLiteError("trainer.limit_test_batches=0 leaves nothing to evaluate.")
    settings, source = open_trained(settings)
    _check_head(settings, source)
    hardware, timeout = Hardware.resolve(settings), settings.parallel.timeout
    with supervising(hardware, timeout) as once:
        folder = choose_folder(config, settings, "evaluate", once)
        once(folder.check_unused)
        today = once(datetime.date.today)
        with once.preparing():
            prepared = PreparedRun.prepare(settings, today, hardware.layout, source, prepare_evaluation)
            if prepared.task.needs_reference:
                prepared = replace(prepared, reference_source=open_reference_of(source, settings))
            prepared.report()
            # The weights are fetched once a node, and checked, before any rank starts.
            _ = prepared.weights, prepared.reference_weights
        once.check_alike(settings, lambda: contents_of(prepared, hardware.runtime))

        def finish() -> None:
            write_metrics(folder, metrics)
            files.write_text(folder.path / "config.yaml", as_yaml(config))
            console.info(f"The metrics are in {folder.metrics}")

        once(lambda: once.take_unused(folder))
        metrics = run_on_ranks(_Evaluation(prepared, hardware), hardware, timeout)
        if not math.isfinite(metrics["test_loss"]):
            models = "the model and of its reference" if prepared.task.needs_reference else "the model"
            raise NemoLiteError(
                f"The loss is not finite, so there are no metrics. Check the weights of {models}."
            )
        once(finish)


def _check_head(settings: Settings, source: ModelSource) -> None:
    task, name = f"task={settings.task.name}", settings.model.path
    if settings.task.spec.has_head and source.head_size is None:
        raise NemoLiteError(
            f"{task} scores the rows with a trained head, and {name} has none. "
            f"Name the hf/ folder of a run with {task}."
        )
    if not settings.task.spec.has_head and source.head_size is not None:
        raise NemoLiteError(f"{task} would ignore the head of {name}. Set task=seq_cls or task=reward.")
