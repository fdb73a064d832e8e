"""One rank's part of a training run, from the first step to the export and the test."""

import math
import shlex
import sys
from functools import partial
from typing import Any

import lightning
from lightning.pytorch.callbacks import BasePredictionWriter, ProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import Ending
from nemo_lite.checkpoint.to_hf import export_checkpoint
from nemo_lite.commands.train.job import Job
from nemo_lite.config.instantiate import instantiate
from nemo_lite.launch.signals import STOP_SIGNALS, StopRequest, handling
from nemo_lite.parallel.collectives import FirstRankFailed, on_first_rank
from nemo_lite.rewards import RewardFailed
from nemo_lite.support import console
from nemo_lite.support.errors import Diverged, NemoLiteError, Preempted
from nemo_lite.training import state
from nemo_lite.training.callbacks.checkpoints import Checkpoints, stopped_early
from nemo_lite.training.callbacks.configured import configured_callbacks
from nemo_lite.training.callbacks.loggers import run_logger
from nemo_lite.training.callbacks.replies import ReplyFiles
from nemo_lite.training.callbacks.reporting import MetricsFile, Progress
from nemo_lite.training.datamodule import DataModule
from nemo_lite.training.module import GPTModule
from nemo_lite.training.strategy import strategy_of
from nemo_lite.training.trainer import batch_limit, build_trainer

# The other keys of `trainer` go to Lightning as they are.
_HARDWARE_KEYS = {"accelerator", "devices", "num_nodes"}
_TRANSLATED_KEYS = {"max_steps", "max_epochs", "val_check_interval", "check_val_every_n_epoch"}


def fit(job: Job) -> list[dict[str, Any]]:
    """Train this rank, and return the states of the caller's callbacks."""
    vars(sys.modules["__main__"]).update(job.main_objects)
    try:
        _fit(job)
    finally:
        for callback in job.callbacks:  # Lightning binds these to the model, which would stay in memory.
            vars(callback).pop("log", None)
            vars(callback).pop("log_dict", None)
    return [callback.state_dict() for callback in job.callbacks]


def _fit(job: Job) -> None:
    prepared, settings = job.prepared, job.prepared.settings
    lightning.seed_everything(settings.seed, verbose=False)  # Callbacks and losses may draw random numbers.
    stop = StopRequest()
    checkpoints = Checkpoints(settings.checkpoint, settings.task.spec, job.folder, job.resume_from, stop)
    module, data = GPTModule(prepared), DataModule(prepared)
    with (
        handling(STOP_SIGNALS, stop),
        run_logger(settings, job.record.id, job.folder) as logger,
    ):
        trainer = build_trainer(settings, job.hardware, logger=logger, **_trainer_arguments(job, checkpoints))
        try:
            trainer.fit(module, datamodule=data, ckpt_path=job.resume_from)
        except MisconfigurationException as error:
            raise NemoLiteError(f"Lightning refuses a callback or a trainer.* value: {error}") from None
        except RewardFailed as error:  # Every rank gets it, and between two updates.
            if not trainer.global_step:
                raise
            checkpoints.save(trainer, even_if_off=True)
            strategy_of(trainer).checkpoint_io.wait()
            advice = (
                f"Step {trainer.global_step} is saved: {checkpoints.way_on('resume=auto goes on from it')}."
            )
            raise RewardFailed(f"{error} {advice}") from None
        exported = _save_and_export(job, trainer, module, checkpoints)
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


def _save_and_export(
    job: Job, trainer: lightning.Trainer, module: GPTModule, checkpoints: Checkpoints
) -> int:
    """The save comes first, so that no failure of the export costs a step. This returns the exported step."""
    checkpoints.copy_earlier_best(trainer)
    state.refuse_lost_edits(module.engine)
    is_saved, failed_save = bool(job.prepared.settings.checkpoint.keep_last), None
    try:
        checkpoints.save(trainer)
        strategy_of(trainer).checkpoint_io.wait()
    except Preempted:
        raise
    except NemoLiteError as error:  # The export is smaller, so the disk may still hold that.
        is_saved, failed_save = False, error
    step = _step_to_export(job, module, checkpoints)
    try:
        _export(job, module, step)
    except (Diverged, Preempted):
        raise
    except Exception as error:
        if not is_saved and failed_save is None:  # The user wants no checkpoints, but does want the model.
            is_saved = True
            checkpoints.save(trainer, even_if_off=True)
            strategy_of(trainer).checkpoint_io.wait()
        if not (trainer.is_global_zero or isinstance(error, NemoLiteError | OSError | FirstRankFailed)):
            raise  # This rank may only have lost the first, which has a message of its own.
        is_plain = isinstance(error, NemoLiteError)
        cause = error if is_plain else f"The export failed ({type(error).__name__}: {error})."
        again = checkpoints.way_on("resume=auto tries the export again")
        advice = f"The last step is saved: {again}." if is_saved else failed_save
        raise NemoLiteError(f"{cause} {advice or ''}".strip()) from (None if is_plain else error)
    if failed_save is not None:
        raise NemoLiteError(f"{failed_save} The model is in {job.folder.hf}")
    if step != trainer.global_step and job.prepared.data.test is not None:
        state.load_weights(module.engine, StoredCheckpoint.open(job.folder.checkpoint(step)))
    return step


def _step_to_export(job: Job, module: GPTModule, checkpoints: Checkpoints) -> int:
    monitor = job.prepared.settings.checkpoint.monitor
    if monitor and checkpoints.best_step is None and not module.has_diverged():
        raise NemoLiteError(
            f"No checkpoint is known to have the best {monitor}, so none is exported. "
            f"`nemo-lite export {shlex.quote(str(job.folder.path))} NEW_FOLDER` exports the last step."
        )
    return checkpoints.best_step or module.global_step


def _export(job: Job, module: GPTModule, step: int) -> None:
    settings, folder = job.prepared.settings, job.folder
    if step == module.global_step:
        module.export_hf(folder.hf)
        return
    console.info(f"Exporting step {step}, which has the best {settings.checkpoint.monitor}.")
    export = partial(export_checkpoint, folder.checkpoint(step), folder.hf, settings.cache_path)
    on_first_rank(export, module.engine.groups.control)


def _trainer_arguments(job: Job, checkpoints: Checkpoints) -> dict[str, Any]:
    settings, epoch = job.prepared.settings, job.prepared.order.steps_per_epoch
    options = settings.trainer
    callbacks = [
        *configured_callbacks(settings),
        *job.callbacks,
        MetricsFile(job.folder.metrics, settings.checkpoint.monitor),
        ReplyFiles(job.folder.path, settings.task.rollouts_every_n_steps),
        checkpoints,
    ]
    if any(isinstance(callback, BasePredictionWriter) for callback in callbacks):
        raise NemoLiteError("A training run predicts nothing, so a BasePredictionWriter cannot work here.")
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
