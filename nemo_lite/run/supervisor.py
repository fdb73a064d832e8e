"""`train` and `predict`: check the config, the data and the folder, and only then start the ranks."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.config.parse import check_monitors, parse
from nemo_lite.config.prediction import refuse_training_options
from nemo_lite.launch.placement import Placement
from nemo_lite.run.plot import save_plot
from nemo_lite.support import console

_PLOT = "loss.png"


@dataclass(frozen=True)
class RunResult:
    output_dir: Path
    hf_dir: Path
    metrics: dict[str, float]  # By their names in metrics.jsonl.


def train(config: DictConfig, callbacks: Sequence[Any] = ()) -> RunResult:
    """Run a recipe. With several ranks, the callbacks get the first rank's `state_dict()` back."""
    config = copy.deepcopy(config)
    settings = parse(config)
    if not callbacks:
        check_monitors(settings)
    if settings.resume is None and settings.output_dir is not None and Placement.from_launcher() is None:
        RunFolder(Path(settings.output_dir).expanduser()).check_unused(can_resume=True)
    from nemo_lite.run.train import launch  # torch is imported only for a config that is sound

    folder, metrics = launch(config, settings, list(callbacks))
    if console.is_first_rank() and not _has_current_plot(folder):
        save_plot(folder.path / _PLOT, {"": folder})
    return RunResult(folder.path, folder.hf, metrics)


def _has_current_plot(folder: RunFolder) -> bool:
    """A finished run that is asked for again is left alone."""
    plot = folder.path / _PLOT
    return plot.exists() and plot.stat().st_mtime_ns >= folder.metrics.stat().st_mtime_ns


def predict(config: DictConfig) -> None:
    config = copy.deepcopy(config)
    settings = parse(config)
    refuse_training_options(settings)
    from nemo_lite.run.predict import launch

    launch(config, settings)
