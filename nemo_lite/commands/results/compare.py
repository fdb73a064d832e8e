"""`compare`: the settings in which some runs differ, their metrics, and one plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.results.plot import save_plot
from nemo_lite.commands.results.summary import metrics_of_model
from nemo_lite.config.messages import plain_config_errors
from nemo_lite.config.migrate import add_missing_keys
from nemo_lite.config.run_file import flattened
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_DIFFER_IN_EVERY_RUN = ("output_dir", "logger.save_dir")


def compare_runs(paths: Sequence[Path], plot: Path) -> None:
    runs = {str(path): RunFolder(path.expanduser()) for path in paths}
    for name, run in runs.items():
        if not run.config.is_file():
            holds_runs = any(run.path.glob("*/config.yaml"))
            advice = f" To compare the runs inside it, name {name}/*/" if holds_runs else ""
            raise NemoLiteError(f"{name} is not a run's folder: it has no config.yaml.{advice}")
    if plot.suffix.lower() != ".png":
        raise NemoLiteError(f"--plot writes a PNG file, so {plot} must end in .png.")

    settings = _rows([_settings(run) for run in runs.values()])
    differing = [row for row in settings if len(set(row[1:])) > 1 and row[0] not in _DIFFER_IN_EVERY_RUN]
    if differing:
        console.table(["Setting", *runs], differing)
    else:
        console.info("The settings are the same.")
    console.table(["Metric", *runs], _rows([_metrics(run) for run in runs.values()]))

    # The folders of evaluate and predict have no steps to draw.
    if trained := {name: run for name, run in runs.items() if "loss" in run.final_metrics()}:
        plot.parent.mkdir(parents=True, exist_ok=True)
        save_plot(plot, trained)
        console.info(f"\nThe curves are in {plot}")


def _settings(run: RunFolder) -> dict[str, str]:
    with plain_config_errors():
        config: Any = OmegaConf.load(run.config)
        add_missing_keys(config)
        values: Any = OmegaConf.to_container(config)
    return {key: "null" if value is None else str(value) for key, value in flattened(values) if value != {}}


def _metrics(run: RunFolder) -> dict[str, str]:
    metrics = metrics_of_model(run, run.exported_step())
    steps = {"steps": run.final_metrics().get("step"), "exported step": run.exported_step()}
    shown = {name: f"{step:,}" for name, step in steps.items() if step is not None}
    return shown | {
        name: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" for name, value in metrics.items()
    }


def _rows(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, "-") for column in columns)] for name in names]
