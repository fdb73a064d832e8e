"""A sweep's jobs: each in a folder of its own, and at the end a table and a plot of them all."""

import copy
import gc
import hashlib
import math
import re
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder, dated_folder
from nemo_lite.commands.results.plot import save_plot
from nemo_lite.commands.supervisor import train
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.parse import parse
from nemo_lite.launch.placement import Placement
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError, Preempted

_LONGEST_NAME = 120
_PLOT = "sweep.png"


@dataclass
class _Job:
    label: str
    folder: RunFolder | None = None  # It is set once the job has finished.
    steps: str = ""
    metric: str = ""
    value: float = math.nan
    failure: str | None = "stopped"

    def cells(self) -> tuple[str, ...]:
        result = self.failure or f"{self.metric} {self.value:.4g}"
        return self.label, self.steps, result, str(self.folder.path) if self.folder else ""


class Sweep:
    def __init__(self) -> None:
        if Placement.from_launcher() is not None:
            raise NemoLiteError(
                "-m starts each job's ranks itself, so it cannot run under torchrun or srun. "
                "Run it as a plain command, or launch each job on its own."
            )
        self._jobs: dict[str, _Job] = {}
        self._root: Path | None = None
        self._held = ExitStack()

    @property
    def has_failures(self) -> bool:
        return any(job.failure for job in self._jobs.values())

    def run_job(self, config: DictConfig, swept: list[str]) -> float:
        """The exported model's metric. A failed job gives NaN, which sweepers take as a failed trial."""
        name = folder_name(swept)
        if name in self._jobs:  # A sweeper may propose the same point twice.
            return self._jobs[name].value
        job = self._jobs[name] = _Job(" ".join(swept) or name)
        console.info(f"\nJob {len(self._jobs)}: {job.label}")
        try:
            self._train(job, copy.deepcopy(config), name)
        except Preempted:
            raise
        except Exception as error:
            is_plain = isinstance(error, NemoLiteError | OSError)
            console.error(str(error) if is_plain else traceback.format_exc())
            job.failure = "failed"
        gc.collect()  # A job that ran in this process holds its GPU memory in reference cycles.
        return job.value

    def _train(self, job: _Job, config: DictConfig, name: str) -> None:
        settings = parse(config)
        if settings.output_dir is not None:
            root = Path(settings.output_dir).expanduser()
        else:
            root = self._root or self._held.enter_context(dated_folder("sweep"))
        RunFolder(root).check_unused()
        if (root / _PLOT).exists() and not any(root.glob("*/run.json")):
            raise NemoLiteError(f"{root / _PLOT} exists, and is no sweep's. Choose another output_dir.")
        self._root = self._root or root
        config.output_dir = escaped(str(root / name))
        result = train(config)
        job.folder, metrics = RunFolder(result.output_dir), result.metrics
        record = job.folder.record()
        assert record is not None and record.ending is not None
        steps, exported_step = record.ending.step, record.ending.exported_step
        job.steps = f"{steps:,}" if exported_step == steps else f"{exported_step:,} of {steps:,}"
        main = "reward" if settings.task.name == "grpo" else "loss"
        job.metric = settings.sweep_metric or (f"val_{main}" if f"val_{main}" in metrics else main)
        if job.metric not in metrics:
            raise NemoLiteError(
                f"The job finished, but sweep_metric={job.metric} is not one of its metrics. "
                f"These are: {', '.join(metrics)}."
            )
        job.value, job.failure = metrics[job.metric], None

    def report(self) -> None:
        self._held.close()
        if not self._jobs:
            return
        console.table(("Job", "Steps", "Result", "Folder"), [job.cells() for job in self._jobs.values()])
        if self._root and (runs := {job.label: job.folder for job in self._jobs.values() if job.folder}):
            save_plot(self._root / _PLOT, runs)
            console.info(f"The loss curves are in {self._root / _PLOT}")


def folder_name(swept: list[str]) -> str:
    """The overrides' order does not change the name. It has no "=" or ",", so an override can hold it."""
    exact = "_".join(sorted(override.lstrip("+").replace("=", "-", 1) for override in swept)) or "job"
    safe = re.sub(r"[^A-Za-z0-9_.+-]+", "-", exact).strip("-.")
    if safe == exact and len(safe) <= _LONGEST_NAME:
        return safe
    return f"{safe[:_LONGEST_NAME]}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
