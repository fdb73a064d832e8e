"""The configured logger, for the length of one job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning.pytorch.loggers import Logger, WandbLogger

from nemo_lite.config.instantiate import escaped, instantiate
from nemo_lite.run.job import Job
from nemo_lite.support.errors import NemoLiteError, Preempted


@contextmanager
def run_logger(job: Job) -> Iterator[Any]:
    settings = job.prepared.settings
    if not settings.logger:
        yield False
        return
    logger, values = instantiate("logger", settings.logger, Logger), settings.model_dump(mode="json")
    try:
        if dist.get_rank() > 0:  # Lightning silences their loggers, but only once it has a Trainer
            yield logger
        elif isinstance(logger, WandbLogger):
            with _wandb_run(job, settings.logger) as logger:
                logger.log_hyperparams(values)
                yield logger
        else:
            logger.log_hyperparams(escaped(values))  # Lightning saves them through OmegaConf
            yield logger
    except Preempted:
        dist.barrier()  # the first rank to report it ends them all, so they wait until the logs are closed
        raise


@contextmanager
def _wandb_run(job: Job, options: dict[str, Any]) -> Iterator[WandbLogger]:
    """Lightning never finishes a W&B run, so a sweep's next job would log into it."""
    import wandb

    ours = {"id": job.record.id, "name": job.folder.path.resolve().name}
    options = options | {key: value for key, value in ours.items() if options.get(key) is None}
    if options.pop("offline", False):  # Lightning would put it in the environment, for all later jobs
        options["mode"] = "offline"
    if (options.get("mode") or os.environ.get("WANDB_MODE")) in ("offline", "dryrun"):
        options.setdefault("resume", None)  # it only draws a warning: `wandb sync` joins the parts by id
    logger = instantiate("logger", options)
    if options.get("anonymous") is None:
        logger._wandb_init.pop("anonymous", None)  # Lightning always passes it, and wandb then warns
    if wandb.run is not None:  # the caller's own, which the caller finishes
        yield logger
        return
    exit_code = 1
    try:
        try:
            _ = logger.experiment
        except wandb.Error as error:
            raise NemoLiteError(
                f"logger=wandb could not start a run: {error} (or set logger.offline=true)."
            ) from None
        yield logger
        exit_code = 0
    finally:
        wandb.finish(exit_code)
        wandb.teardown()  # its service would outlive a rank, which ends without running exit handlers
