"""One rank's part of a training run, from the first step to the export and the test."""

import math
from typing import Any

import lightning
from lightning.pytorch.callbacks import BasePredictionWriter, ProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from nemo_lite.callbacks.checkpoints import Checkpoints, stopped_early
from nemo_lite.callbacks.configured import configured_callbacks
from nemo_lite.callbacks.loggers import run_logger
from nemo_lite.callbacks.reporting import MetricsFile, Progress
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import Ending
from nemo_lite.checkpoint.to_hf import export_checkpoint
from nemo_lite.config.instantiate import instantiate
from nemo_lite.launch.signals import STOP_SIGNALS, StopRequest, handling
from nemo_lite.parallel.collectives import on_first_rank
from nemo_lite.run.job import Job
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training import state
from nemo_lite.training.datamodule import DataModule
from nemo_lite.training.module import GPTModule
from nemo_lite.training.strategy import strategy_of
from nemo_lite.training.trainer import batch_limit, build_trainer

# The other keys of `trainer` go to Lightning as they are.
_HARDWARE_KEYS = {"accelerator", "devices", "num_nodes"}
_TRANSLATED_KEYS = {"max_steps", "max_epochs", "val_check_interval", "check_val_every_n_epoch"}


def fit(job: Job) -> None:
    prepared, settings = job.prepared, job.prepared.settings
    lightning.seed_everything(settings.seed, verbose=False)  # Callbacks and losses may draw random numbers.
    stop = StopRequest()
    checkpoints = Checkpoints(settings.checkpoint, settings.task.spec, job.folder, job.resume_from, stop)
    module, data = GPTModule(prepared), DataModule(prepared)
    with (
        handling(STOP_SIGNALS, stop),
        run_logger(settings, job.record.id, job.folder.path.resolve().name) as logger,
    ):
        trainer = build_trainer(settings, job.hardware, logger=logger, **_trainer_arguments(job, checkpoints))
        try:
            trainer.fit(module, datamodule=data, ckpt_path=job.resume_from)
        except MisconfigurationException as error:
            raise NemoLiteError(f"Lightning refuses a callback or a trainer.* value: {error}") from None
        exported = _export_and_save(job, trainer, module, checkpoints)
        stop.deferred = False
        checkpoints.stop_if_asked(trainer)
        if prepared.data.test is not None:
            trainer.test(module, datamodule=data, verbose=False)
    strategy_of(trainer).close()

    if trainer.is_global_zero:
        is_final = trainer.global_step == job.total_steps or stopped_early(trainer)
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
    settings, strategy, failure = job.prepared.settings, strategy_of(trainer), None
    if best is not None:
        console.info(f"Exporting step {step}, which has the best {settings.checkpoint.monitor}.")
    elif settings.checkpoint.monitor and checkpoints.best_step is None:
        console.warn(f"No step has a value of {settings.checkpoint.monitor}, so the last one is exported.")
    try:
        if best is None:
            module.export_hf(job.folder.hf)
        else:
            cache = settings.cache_path
            on_first_rank(lambda: export_checkpoint(best, job.folder.hf, cache), strategy.groups.control)
    except NemoLiteError as error:
        failure = error  # The training is still worth saving.
    checkpoints.save(trainer)
    strategy.checkpoint_io.wait()
    if failure is not None:
        advice = " The last step is saved: resume=auto tries the export again."
        raise NemoLiteError(f"{failure}{advice}") if settings.checkpoint.keep_last else failure
    if best is not None and job.prepared.data.test is not None:
        state.load_weights(module.engine, StoredCheckpoint.open(best))
    return step


def _trainer_arguments(job: Job, checkpoints: Checkpoints) -> dict[str, Any]:
    settings, epoch = job.prepared.settings, job.prepared.order.steps_per_epoch
    options = settings.trainer
    callbacks = [
        MetricsFile(job.folder.metrics),
        *configured_callbacks(settings),
        *job.callbacks,
        checkpoints,
    ]
    if any(isinstance(callback, BasePredictionWriter) for callback in callbacks):
        console.warn("A training run predicts nothing, so its BasePredictionWriter writes nothing.")
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options.enable_progress_bar and not has_own_bar:
        callbacks.insert(0, Progress(job.total_steps))
    interval = options.val_check_interval or epoch * (options.check_val_every_n_epoch or 1)
    if isinstance(interval, float) and interval <= 1:  # As in Lightning, 1.0 is an epoch and 1 is a step.
        interval = max(interval * epoch, 1)
    arguments = {
        "num_sanity_val_steps": -1,  # The whole validation runs before the first step.
        **options.model_dump(exclude=_HARDWARE_KEYS | _TRANSLATED_KEYS, exclude_none=True),
        "callbacks": callbacks,
        "enable_checkpointing": True,
        "enable_progress_bar": has_own_bar,
        "default_root_dir": job.folder.path,
        "max_steps": job.total_steps,
        "max_epochs": math.ceil(job.total_steps / epoch),
        "check_val_every_n_epoch": None,  # The interval then counts steps across epochs.
        "val_check_interval": int(interval),
    }
    data = job.prepared.data
    for key, split in {"limit_val_batches": data.val, "limit_test_batches": data.test}.items():
        if split is not None and key in arguments:
            arguments[key] = batch_limit(arguments[key], len(split), settings)
    if isinstance(options.profiler, dict):
        arguments["profiler"] = instantiate("trainer.profiler", options.profiler)
    return arguments
