"""The configured logger, for the length of one job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loggers import Logger

from nemo_lite.config.instantiate import instantiate
from nemo_lite.run.job import Job


@contextmanager
def run_logger(job: Job) -> Iterator[Any]:
    settings = job.recipe.settings
    yield instantiate("logger", settings.logger, Logger) if settings.logger else False
