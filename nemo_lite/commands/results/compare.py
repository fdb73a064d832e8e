"""`compare`: the settings in which some runs differ, their metrics, and one plot."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import batched, takewhile, zip_longest
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from rich.cells import cell_len, chop_cells, set_cell_size

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.results.plot import save_plot
from nemo_lite.commands.results.summary import metrics_of_model, working_folder
from nemo_lite.config.messages import plain_config_errors
from nemo_lite.config.migrate import add_missing_keys
from nemo_lite.config.run_file import flattened
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_DIFFER_IN_EVERY_RUN = ("output_dir", "logger.save_dir")
_SHAPE_A_SCORE = ("generate.", "rewards.", "task.name", "data.max_rows", "data.columns.")
_REWARDS = ("reward", "val_reward", "test_reward")
_LEAST_WIDTH = 10


class _ReadOnce(RunFolder):
    """The tables and the plot all ask for the metrics, which a long run has many of."""

    def metric_lines(self) -> list[dict[str, Any]]:
        return self._lines

    @cached_property
    def _lines(self) -> list[dict[str, Any]]:
        return super().metric_lines()


def compare_runs(paths: Sequence[Path], plot: Path) -> None:
    runs: dict[str, RunFolder] = {str(path): _ReadOnce(path.expanduser()) for path in paths}
    for name, run in runs.items():
        if not run.config.is_file():
            holds_runs = any(run.path.glob("*/config.yaml"))
            advice = f" To compare the runs inside it, name {name}/*/" if holds_runs else ""
            raise NemoLiteError(f"{name} is not a run's folder: it has no config.yaml.{advice}")
    if plot.suffix.lower() != ".png":
        raise NemoLiteError(f"--plot writes a PNG file, so {plot} must end in .png.")

    settings = {name: _settings(run) for name, run in runs.items()}
    measured = {name: _measured_run(run, settings[name], runs) for name, run in runs.items()}
    columns = [name for name in runs if measured[name] is None]
    rows = _rows([settings[name] for name in columns])
    if differing := [row for row in rows if len(set(row[1:])) > 1 and row[0] not in _DIFFER_IN_EVERY_RUN]:
        _print_table("Setting", columns, differing)
    elif len(columns) > 1:
        console.info("The settings are the same.")
    # A score goes under the run that it measures, and beside the other models' scores on the same test.
    scores = [name for name, run in runs.items() if run.record() is None and any(measured.values())]
    rows = _rows([{} if name in scores else _metrics(runs[name]) for name in columns])
    tests: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for name in scores:
        test, column = (
            _test_of(runs[name], settings[name], [settings[each] for each in scores]),
            measured[name] or name,
        )
        tests[f"{test} ({name})" if column in tests[test] else test][column] = _metrics(runs[name])
    for test, found in tests.items():
        rows += [[f"{test}:"], *_rows([found.get(name, {}) for name in columns])]
    _print_table("Metric", columns, rows)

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


def _measured_run(folder: RunFolder, settings: dict[str, str], runs: dict[str, RunFolder]) -> str | None:
    """For a folder of evaluate or predict, the one of `runs` whose model it has scored."""
    if folder.record() is not None:
        return None
    working = working_folder(folder.path.resolve(), settings.get("output_dir", ""))
    model = (working / Path(settings["model.path"]).expanduser()).resolve()
    for name, run in runs.items():
        if run.record() and model in (each.resolve() for each in (run.path, run.hf, run.adapter)):
            return name
    return None


def _test_of(folder: RunFolder, own: dict[str, str], all_scores: list[dict[str, str]]) -> str:
    """Its rows, and the settings in which it differs from other scores on those rows."""
    others = [each for each in all_scores if each["data.test"] == own["data.test"]]
    keys = [
        key
        for key in own
        if key.startswith(_SHAPE_A_SCORE) and any(each.get(key) != own[key] for each in others)
    ]
    command = "predict" if (folder.path / "predictions.jsonl").exists() else "evaluate"
    return ", ".join([f"{command} on {own['data.test']}", *(f"{key}={own[key]}" for key in keys)])


def _print_table(kind: str, names: list[str], rows: list[list[str]]) -> None:
    """Long cells are folded, and the runs that the terminal has no room for get another table.

    A row of one cell is a title.
    """
    width, rows = console.out.width, [[kind, *_short(names)], *rows]
    cells = [row for row in rows if len(row) > 1]
    first = min(max(len(row[0]) for row in cells), width // 2)
    for some in batched(range(1, len(names) + 1), max((width - first) // (_LEAST_WIDTH + 2), 1)):
        room = (width - first) // len(some) - 2
        widths = [first, *(min(max(cell_len(row[place]) for row in cells), room) for place in some)]
        console.info("")
        for row in rows:
            if len(row) == 1:
                console.info("\n".join(["", *textwrap.wrap(row[0], width)]))
                continue
            texts = (console.printable(row[place]).replace("\n", " ") for place in (0, *some))
            for line in zip_longest(*map(chop_cells, texts, widths), fillvalue=""):
                console.info("  ".join(map(set_cell_size, line, widths)).rstrip())


def _short(names: list[str]) -> list[str]:
    """The paths without the folder that holds them all."""
    parents = zip(*(Path(name).parent.parts for name in names), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, parents)))
    return [str(Path(*Path(name).parts[shared:])) for name in names]


def _metrics(run: RunFolder) -> dict[str, str]:
    metrics = metrics_of_model(run, run.exported_step())
    steps = {"steps": run.final_metrics().get("step"), "exported step": run.exported_step()}
    shown = {name: f"{step:,}" for name, step in steps.items() if step is not None}
    rewards_first = sorted(metrics.items(), key=lambda each: each[0] not in _REWARDS)
    return shown | {
        name: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" for name, value in rewards_first
    }


def _rows(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, "-") for column in columns)] for name in names]
