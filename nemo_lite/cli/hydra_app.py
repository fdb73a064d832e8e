"""Hydra's runs and sweeps, without its folders, its log files and its tracebacks."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from nemo_lite.config.compose import ConfigSources
from nemo_lite.config.messages import plain_config_errors
from nemo_lite.support.errors import NemoLiteError

# Hydra writes before any check of ours has run, so it is told to write nothing. "." exists already.
_NO_FILES = {
    "hydra.run.dir": ".",
    "hydra.sweep.subdir": ".",
    "hydra.output_subdir": "null",
    "hydra.job.chdir": "false",
    "hydra/job_logging": "none",
    "hydra/hydra_logging": "none",
}


class _JobError(BaseException):
    """Carries a job's error past Hydra, which would print it and go on with the next job."""


class HydraApp:
    def __init__(self, arguments: Namespace) -> None:
        if arguments.cfg is None and (arguments.resolve or arguments.package):
            raise NemoLiteError("--resolve and --package go with --cfg.")
        self._arguments = arguments
        sources = ConfigSources(arguments.config_dir, arguments.config_path, arguments.config_name)
        with plain_config_errors():
            self._sources, given = sources.with_arguments(arguments.overrides)
            self._overrides = [*given, *(f"{key}={value}" for key, value in _NO_FILES.items())]
            self._given = OverridesParser.create().parse_overrides(given)
            self._sources.check(self._given)
        for override in self._given:
            if override.key_or_group in (*_NO_FILES, "hydra.sweep.dir"):
                raise NemoLiteError(f"{override.key_or_group} is not used: a run writes only to output_dir.")
        self._hydra = Hydra("nemo-lite", self._sources.loader())
        # A config may also ask for a sweep. Only composing it tells, which takes a moment.
        self.is_sweep = arguments.cfg is None and (
            getattr(arguments, "multirun", False)
            or self._hydra.get_mode(self._sources.name, self._overrides) == RunMode.MULTIRUN
        )

    def run[T](self, task: Callable[[DictConfig], T]) -> T | None:
        """The task's result, or None after `--cfg`, which only prints."""
        arguments, name = self._arguments, self._sources.name
        with _errors():
            if arguments.cfg is not None:
                self._hydra.show_cfg(
                    name, self._overrides, arguments.cfg, arguments.package, arguments.resolve
                )
                return None
            return self._hydra.run(name, self._job(task), [*self._overrides, "hydra.mode=RUN"]).return_value

    def sweep(self, task: Callable[[DictConfig, list[str]], float]) -> None:
        """The task gets a job's config and its swept overrides, and returns its metric to the sweeper."""
        fixed = {override.get_key_element() for override in self._given if not override.is_sweep_override()}

        def job(config: DictConfig) -> float:
            return task(config, [each for each in _job_overrides() if each.partition("=")[0] not in fixed])

        # Every sweeper saves its own config, with no way to turn that off.
        with _errors(), tempfile.TemporaryDirectory() as scratch:
            overrides = [*self._overrides, "hydra.mode=MULTIRUN", f"hydra.sweep.dir='{scratch}'"]
            config = self._hydra.compose_config(self._sources.name, overrides, RunMode.MULTIRUN)
            if not config.hydra.launcher._target_.endswith(".BasicLauncher"):
                raise NemoLiteError("hydra/launcher must be basic: a sweep starts each job's ranks itself.")
            self._hydra.multirun(self._sources.name, self._job(job), overrides)

    def _job(self, task: Callable[[DictConfig], Any]) -> Callable[[DictConfig], Any]:
        def job(config: DictConfig) -> Any:
            try:
                self._sources.warn_if_unused(_job_overrides())
                return task(config)
            except Exception as error:
                raise _JobError(error) from None

        return job


def _job_overrides() -> Any:
    """The running job's overrides as they were written, with no `${...}` resolved."""
    return OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False)


@contextmanager
def _errors() -> Iterator[None]:
    try:
        with plain_config_errors():
            yield
    except _JobError as escape:
        error = escape.args[0]
        raise error from error.__cause__
