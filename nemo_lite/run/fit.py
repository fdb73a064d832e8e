"""One rank's part of a training run, from the first step to the export and the test."""

import math
from typing import Any

import lightning
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar

from nemo_lite import console
from nemo_lite.checkpoint import state
from nemo_lite.checkpoint.export import export_checkpoint
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.config.instantiate import instantiate
from nemo_lite.data.datamodule import DataModule
from nemo_lite.module import GPTModule
from nemo_lite.parallel.collectives import on_first_rank
from nemo_lite.parallel.strategy import strategy_of
from nemo_lite.run.checkpoints import Checkpoints
from nemo_lite.run.folder import Ending
from nemo_lite.run.job import Job
from nemo_lite.run.loggers import run_logger
from nemo_lite.run.reporting import MetricsFile, Progress
from nemo_lite.run.trainer import build_trainer

_PASSED_ON = {
    "log_every_n_steps",
    "limit_val_batches",
    "limit_test_batches",
    "num_sanity_val_steps",
    "min_steps",
    "min_epochs",
    "max_time",
    "deterministic",
    "detect_anomaly",
    "profiler",
    "enable_model_summary",
}


def fit(job: Job) -> None:
    recipe, settings = job.recipe, job.recipe.settings
    lightning.seed_everything(
        settings.seed, verbose=False
    )  # for callbacks and losses: our code seeds its own
    checkpoints = Checkpoints(settings.checkpoint, job.folder, job.total_steps, job.resume_from)
    module, data = GPTModule(recipe), DataModule(recipe)
    with run_logger(job) as logger:
        trainer = build_trainer(settings, job.hardware, logger=logger, **_trainer_arguments(job, checkpoints))
        trainer.fit(module, datamodule=data, ckpt_path=job.resume_from)
        exported = _export_and_save(job, trainer, module, checkpoints)
        if recipe.data.test is not None:
            trainer.test(module, datamodule=data, verbose=False)
    strategy_of(trainer).close()

    if trainer.is_global_zero:
        stoppers = [callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping)]  # type: ignore[attr-defined]
        is_final = trainer.global_step == job.total_steps or any(s.stopping_reason.value for s in stoppers)
        ending = Ending(
            step=trainer.global_step, planned_steps=job.total_steps, is_final=is_final, exported_step=exported
        )
        job.folder.write_record(job.record.model_copy(update={"ending": ending}))


def _export_and_save(
    job: Job, trainer: lightning.Trainer, module: GPTModule, checkpoints: Checkpoints
) -> int:
    """Leaves the exported weights in the model, for the test, and returns their step."""
    checkpoints.adopt_best(trainer)
    step = checkpoints.best_step or trainer.global_step
    best = None if step == trainer.global_step else job.folder.checkpoint(step)
    if best is None:
        module.export_hf(job.folder.hf)
    else:
        console.info(f"Exporting step {step}, which has the best {job.recipe.settings.checkpoint.monitor}.")
        cache = job.recipe.settings.cache_path
        on_first_rank(
            lambda: export_checkpoint(best, job.folder.hf, cache), strategy_of(trainer).groups.control
        )
    checkpoints.save(trainer)
    strategy_of(trainer).checkpoint_io.wait()
    if best is not None and job.recipe.data.test is not None:
        state.restore(module.engine, StoredCheckpoint.open(best), with_moments=False)
    return step


def _trainer_arguments(job: Job, checkpoints: Checkpoints) -> dict[str, Any]:
    settings, epoch = job.recipe.settings, job.recipe.order.steps_per_epoch
    options = settings.trainer
    configured = [
        instantiate(f"callbacks.{name}", part, lightning.Callback)
        for name, part in settings.callbacks.items()
        if part
    ]
    callbacks = [MetricsFile(job.folder.metrics), *configured, *job.callbacks, checkpoints]
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options.enable_progress_bar and not has_own_bar:
        callbacks.insert(0, Progress(job.total_steps))
    interval = options.val_check_interval or epoch * (options.check_val_every_n_epoch or 1)
    arguments = {
        "callbacks": callbacks,
        "enable_checkpointing": True,
        "enable_progress_bar": has_own_bar,
        "default_root_dir": job.folder.path,
        "max_steps": job.total_steps,
        "max_epochs": math.ceil(job.total_steps / epoch),
        "num_sanity_val_steps": -1,  # the validation before the first step
        "check_val_every_n_epoch": None,  # so the interval counts steps across epochs
        "val_check_interval": int(interval) if interval >= 1 else max(int(interval * epoch), 1),
    }
    arguments |= options.model_dump(include=_PASSED_ON, exclude_none=True)
    if isinstance(options.profiler, dict):
        arguments["profiler"] = instantiate("trainer.profiler", options.profiler)
    return arguments
