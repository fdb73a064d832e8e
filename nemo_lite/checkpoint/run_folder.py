"""A run's `output_dir`: its files, its lock, and the record of how far the run got."""

import datetime
import itertools
import json
import math
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from nemo_lite.checkpoint.invariants import ResumeInvariants
from nemo_lite.config.saved import as_yaml
from nemo_lite.config.schema import CheckpointSettings
from nemo_lite.support import console, files, lock
from nemo_lite.support.errors import NemoLiteError

_RESULTS = ("metrics.jsonl", "checkpoints", "hf", "predictions.jsonl")
_ADAPTER_IN_EXPORT = Path("hf/adapter")
_METRICS_LINE = TypeAdapter(dict[str, float], config=ConfigDict(strict=True))
_MOST_STEPS = 2**53


class Ending(BaseModel):
    step: int
    planned_steps: int
    is_final: bool  # It is false if a time limit, or a callback other than EarlyStopping, stopped the run.
    exported_step: int


class RunRecord(BaseModel):
    """The content of `run.json`."""

    model_config = ConfigDict(populate_by_name=True)

    format_version: int = 1
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])  # A logger resumes its run by this.
    date: datetime.date
    resume_invariants: ResumeInvariants
    ending: Ending | None = None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunFolder":
        return cls(checkpoint.resolve().parent.parent)

    @property
    def hf(self) -> Path:
        return self.path / "hf"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def plot(self) -> Path:
        return self.path / "loss.png"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def checkpoints(self) -> list[Path]:
        """The run's own checkpoints, newest first. A ModelCheckpoint may keep others beside them."""
        found = [path for path in self.path.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def has_results(self) -> bool:
        return any((self.path / name).exists() for name in _RESULTS)

    def check_unused(self, can_resume: bool = False) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise NemoLiteError(f"output_dir {self.path} is a file.")
        # A run that failed before its first step left nothing to lose.
        if self.has_results() or (self.config.exists() and self.record() is None):
            advice = ", or set resume=auto to go on with it" if can_resume else ""
            raise NemoLiteError(f"output_dir {self.path} holds another run. Choose another folder{advice}.")

    def check_free_to_train(self, can_resume: bool = False) -> None:
        """A new training run must not overwrite a file, nor leave an older one where its own belongs."""
        self.check_unused(can_resume)
        self.record()  # This refuses a run.json that is not ours.
        if self.plot.exists() or self.has_other_adapter():
            raise NemoLiteError(
                f"{self.plot if self.plot.exists() else self.adapter} exists, and the run would write its "
                "own there. Choose another output_dir."
            )

    def locked(self) -> AbstractContextManager[None]:
        return lock.locked(self.path / ".lock", f"output_dir {self.path}")

    def set_aside(self, path: Path) -> None:
        """Move what the run cannot use out of its way. It may be the last copy of some weights."""
        (parent := self.path / "set_aside").mkdir(exist_ok=True)
        names = itertools.chain([path.name], (f"{path.name}-{number}" for number in itertools.count(2)))
        target = next(parent / name for name in names if not (parent / name).exists())
        shutil.move(path, target)
        console.warn(f"{path} is moved to {target}. Remove it once you do not need it.")

    def record(self) -> RunRecord | None:
        path = self.path / "run.json"
        try:
            return RunRecord.model_validate_json(path.read_bytes()) if path.is_file() else None
        except ValidationError:
            raise NemoLiteError(
                f"{path} is damaged, or is not the record of a nemo_lite run. To train, choose another "
                "output_dir. There, resume=PATH goes on from a checkpoint of this folder."
            ) from None

    def write_config(self, config: DictConfig) -> None:
        files.write_text(self.config, as_yaml(config))

    def write_record(self, record: RunRecord) -> None:
        files.write_text(self.path / "run.json", record.model_dump_json(indent=2, by_alias=True))

    def metric_lines(self) -> list[dict[str, Any]]:
        """Every value is a number. A damaged line, such as one that a kill cut short, is left out."""
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with suppress(ValidationError):
                line = _METRICS_LINE.validate_json(text)
                if "step" not in line:
                    lines.append(line)
                elif (step := line["step"]).is_integer() and 0 <= step < _MOST_STEPS:
                    lines.append(line | {"step": int(step)})
        return lines

    def final_metrics(self) -> dict[str, float]:
        return {name: value for line in self.metric_lines() for name, value in line.items()}

    def exported_step(self) -> int | None:
        """The step whose model is in `hf/`. None if the run has not ended, or is no training run."""
        record = self.record()
        return record.ending.exported_step if record and record.ending else None

    def metrics_at(self, step: int | None) -> dict[str, float]:
        """The metrics of the model after `step`. None gives the last value of each metric."""
        metrics: dict[str, float] = {}
        is_exported = step == self.exported_step()
        for line in self.metric_lines():
            # The test scores the exported model, but its line has the number of the run's last step.
            if step is None or (is_exported if _is_of_the_test(line) else line.get("step") == step):
                metrics |= line
        return {name: value for name, value in metrics.items() if name != "step"}

    def exported_metrics(self) -> dict[str, float]:
        """The metrics of the model in `hf/`, with its step."""
        step = self.exported_step()
        return metrics | {"step": step} if step is not None and (metrics := self.metrics_at(step)) else {}

    def inherit_metrics(self, earlier: "RunFolder", step: int) -> None:
        """Keep the lines up to a checkpoint's step; the run writes the later ones again."""
        kept = [
            line
            for line in earlier.metric_lines()
            if step > 0 and line.get("step", math.inf) <= step and not _is_of_the_test(line)
        ]
        if kept:
            files.write_text(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))
        else:
            self.metrics.unlink(missing_ok=True)

    def has_other_adapter(self) -> bool:
        """Whether `adapter` is anything but the link into this run's export."""
        if self.adapter.is_symlink():
            return self.adapter.resolve() != (self.path / _ADAPTER_IN_EXPORT).resolve()
        return self.adapter.exists()

    def link_adapter(self) -> None:
        if (self.path / _ADAPTER_IN_EXPORT).is_dir() and not self.adapter.exists():
            self.adapter.symlink_to(_ADAPTER_IN_EXPORT)


def _is_of_the_test(line: dict[str, Any]) -> bool:
    return "test_loss" in line or "test_completions/mean_length" in line  # GRPO's test has no loss.


def save_periods(settings: CheckpointSettings, steps_per_epoch: int) -> list[int]:
    """A step is saved if its number is a multiple of one of these."""
    periods = settings.every_n_steps, (settings.every_n_epochs or 0) * steps_per_epoch
    return [period for period in periods if period]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


@contextmanager
def dated_folder(name: str) -> Iterator[Path]:
    """Making the folder reserves its name against other processes. If it stays empty, it is removed."""
    parent = Path("runs")
    stem, had_parent = f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}", parent.exists()
    for number in itertools.count(1):
        path = parent / (f"{stem}-{number}" if number > 1 else stem)
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise NemoLiteError(f"output_dir {path} cannot be written: {error.strerror}.") from None
    try:
        yield path
    finally:
        with suppress(OSError):
            path.rmdir()
            if not had_parent:
                parent.rmdir()
