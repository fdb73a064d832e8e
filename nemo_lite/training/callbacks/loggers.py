"""The configured logger, for the length of one job. Once it has started, its failure never ends the run."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch.distributed as dist
import yaml
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.saved import without_secrets
from nemo_lite.config.schema import Settings
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError, Preempted
from nemo_lite.training.callbacks.configured import build_checked
from nemo_lite.training.lightning_private import omit_wandb_anonymous

_WRITING_METHODS = (
    "log_metrics",
    "log_hyperparams",
    "log_graph",
    "log_text",
    "after_save_checkpoint",
    "save",
    "finalize",
)


@contextmanager
def run_logger(settings: Settings, run_id: str, folder: RunFolder) -> Iterator[Any]:
    if not settings.logger:
        yield False
        return
    logger, values = build_checked("logger", settings.logger, Logger), settings.model_dump(mode="json")
    try:
        if dist.get_rank() > 0:  # Lightning silences these ranks' loggers only once it has a Trainer.
            yield logger
            return
        guard, values = _FailureGuard(), without_secrets(values, yaml.safe_load(folder.config.read_bytes()))
        with guard.watching_threads(), ExitStack() as running:
            with _plain_start_errors():
                if isinstance(logger, WandbLogger):
                    defaults = {"id": run_id, "name": folder.path.resolve().name}
                    logger = running.enter_context(_wandb_run(settings.logger, defaults, guard))
                    logger.log_hyperparams(values)
                else:
                    logger.log_hyperparams(escaped(values))  # Lightning saves them through OmegaConf.
                    _ = getattr(logger, "experiment", None)
            if isinstance(logger, TensorBoardLogger):  # W&B's logger has a method of this name already.
                vars(logger)["log_text"] = logger.experiment.add_text
            for name in filter(partial(hasattr, logger), _WRITING_METHODS):
                setattr(logger, name, partial(guard.call, getattr(logger, name)))
            yield logger
    except Preempted:
        dist.barrier()  # The first rank to report the stop ends all others, so the logs are closed first.
        raise


@contextmanager
def _plain_start_errors() -> Iterator[None]:
    """A logger hands its further arguments to its library, which sees them only now."""
    try:
        yield
    except NemoLiteError:
        raise
    except Exception as error:
        raise NemoLiteError(
            f"The logger could not start ({type(error).__name__}: {error}). "
            "Check logger.*, or set logger=none."
        ) from None


class _FailureGuard:
    """Turns a logger's first failure into a warning, and leaves the logger alone from then on."""

    def __init__(self) -> None:
        self._has_failed = False

    def call(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._has_failed:
            return
        try:
            method(*args, **kwargs)
        except Preempted:  # A signal's handler raises this in whatever code is running.
            raise
        except Exception as error:
            self._fail(error)

    @contextmanager
    def watching_threads(self) -> Iterator[None]:
        """TensorBoard writes from a thread of its own, whose failure would print a traceback."""
        previous = threading.excepthook

        def hook(failure: threading.ExceptHookArgs) -> None:
            if type(failure.thread).__module__.startswith("tensorboard"):
                self._fail(failure.exc_value)
            else:
                previous(failure)

        threading.excepthook = hook
        try:
            yield
        finally:
            threading.excepthook = previous

    def _fail(self, error: BaseException | None) -> None:
        had_failed, self._has_failed = self._has_failed, True
        if not had_failed:
            console.warn(
                f"The logger failed ({type(error).__name__}: {error}), so it gets nothing more. "
                "The metrics still go to metrics.jsonl."
            )


@contextmanager
def _wandb_run(
    options: dict[str, Any], defaults: dict[str, str], guard: _FailureGuard
) -> Iterator[WandbLogger]:
    """Lightning never finishes a W&B run, so a sweep's next job would log into it."""
    import wandb

    options = options | {key: value for key, value in defaults.items() if options.get(key) is None}
    if options.pop("offline", False):  # Lightning would set it in the environment, for all later jobs too.
        options["mode"] = "offline"
    if (options.get("mode") or os.environ.get("WANDB_MODE")) in ("offline", "dryrun"):
        # Offline, wandb warns of `resume`. Its sync joins the parts by their id.
        options.setdefault("resume", None)
    logger = build_checked("logger", options, WandbLogger)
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
        guard.call(wandb.finish, exit_code)
        with suppress(Exception):  # It fails if a signal has ended the service already.
            wandb.teardown()  # A rank runs no exit handlers, so wandb's service would outlive it.
