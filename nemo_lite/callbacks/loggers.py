"""The configured logger, for the length of one job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning.pytorch.loggers import Logger, WandbLogger

from nemo_lite.config.instantiate import escaped, instantiate
from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError, Preempted
from nemo_lite.training.lightning_private import omit_wandb_anonymous


@contextmanager
def run_logger(settings: Settings, run_id: str, run_name: str) -> Iterator[Any]:
    if not settings.logger:
        yield False
        return
    logger, values = instantiate("logger", settings.logger, Logger), settings.model_dump(mode="json")
    try:
        if dist.get_rank() > 0:  # Lightning silences these ranks' loggers only once it has a Trainer.
            yield logger
        elif isinstance(logger, WandbLogger):
            with _wandb_run(settings.logger, {"id": run_id, "name": run_name}) as logger:
                logger.log_hyperparams(values)
                yield logger
        else:
            logger.log_hyperparams(escaped(values))  # Lightning saves them through OmegaConf.
            yield logger
    except Preempted:
        dist.barrier()  # The first rank to report the stop ends all others, so the logs are closed first.
        raise


@contextmanager
def _wandb_run(options: dict[str, Any], defaults: dict[str, str]) -> Iterator[WandbLogger]:
    """Lightning never finishes a W&B run, so a sweep's next job would log into it."""
    import wandb

    options = options | {key: value for key, value in defaults.items() if options.get(key) is None}
    if options.pop("offline", False):  # Lightning would set it in the environment, for all later jobs too.
        options["mode"] = "offline"
    if (options.get("mode") or os.environ.get("WANDB_MODE")) in ("offline", "dryrun"):
        options.setdefault(
            "resume", None
        )  # Offline, wandb warns of `resume`. Its sync joins the parts by id.
    logger = instantiate("logger", options)
    if options.get("anonymous") is None:
        omit_wandb_anonymous(logger)
    if wandb.run is not None:  # The caller started this run, and so also finishes it.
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
        wandb.teardown()  # A rank ends without running exit handlers, so wandb's service would outlive it.
