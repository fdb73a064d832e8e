"""`evaluate`: a task's metrics on `data.test`, in any layout, with no training."""

import datetime
from dataclasses import dataclass

from omegaconf import DictConfig

from nemo_lite.config.saved import as_yaml
from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import prepare_evaluation
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.run.once import choose_folder, supervising
from nemo_lite.run.predictions import write_metrics
from nemo_lite.support import console, files
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun


@dataclass(frozen=True)
class _Evaluation:
    """What every rank runs."""

    prepared: PreparedRun
    hardware: Hardware

    def __call__(self) -> dict[str, float]:
        from nemo_lite.callbacks.reporting import ScoringProgress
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
    hardware, timeout = Hardware.resolve(settings), settings.parallel.timeout
    with supervising(hardware, timeout) as once:
        folder = choose_folder(config, settings, "evaluate", once)
        once(folder.check_unused)
        today = datetime.date.today()
        prepared = PreparedRun.prepare(settings, today, hardware.layout, read_data=prepare_evaluation)
        prepared.report()
        _ = prepared.weights  # They are fetched once a node, and checked, before any rank starts.
        _warn_of_empty_metrics(prepared)

        def finish() -> None:
            write_metrics(folder, metrics)
            files.write_text(folder.path / "config.yaml", as_yaml(config))
            console.info(f"The metrics are in {folder.metrics}")

        once(lambda: once.take_unused(folder))
        metrics = run_on_ranks(_Evaluation(prepared, hardware), hardware, timeout)
        once(finish)


def _warn_of_empty_metrics(prepared: PreparedRun) -> None:
    settings, source = prepared.settings, prepared.source
    task = f"task={settings.task.name}"
    if prepared.task.needs_reference and settings.model.reference is None:
        console.warn(
            f"{task} measures a model against its reference, which is now the model itself, so every reward "
            "is 0. Set model.reference to the model that the training started from."
        )
    if settings.task.spec.has_head and source.head_size is None:
        console.warn(f"{source.name} has no trained head, so {task} scores it with a random one.")
    if not settings.task.spec.has_head and source.head_size is not None:
        console.warn(f"{task} does not read the head of {source.name}. task=seq_cls or task=reward does.")
