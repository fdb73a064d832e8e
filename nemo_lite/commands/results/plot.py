"""The curves of one run or of several, as a PNG: the losses, and the task's main metric."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.config.task_specs import TASKS
from nemo_lite.support import console, files

_LINE_STYLES = ("-", "--", ":", "-.")
_COLOURS = 10  # matplotlib's cycle has this many.
_MOST_POINTS = 500
_GRPO_PANELS = ("reward", "val_reward", "completions/mean_length")


def save_plot(path: Path, runs: Mapping[str, RunFolder]) -> None:
    with files.whole_file(path) as draft:
        draw(runs).savefig(draft, format="png")


def draw(runs: Mapping[str, RunFolder]) -> Any:
    """The keys of `runs` are the legend's labels. A single run gets no legend."""
    from matplotlib.figure import Figure  # pyplot has global state, and wants a display.

    lines = {label: run.metric_lines() for label, run in runs.items()}
    metrics = _panels(runs)
    width, height = (
        5 * len(metrics),
        4 + (0.22 * len(runs) + 0.1 if len(runs) > 1 else 0),
    )  # These are inches.
    figure = Figure(figsize=(width, height), dpi=110)
    # The margins are fixed, because matplotlib's automatic layout draws the whole figure a second time.
    figure.subplots_adjust(0.8 / width, 1 - 3.45 / height, 1 - 0.2 / width, 1 - 0.35 / height, wspace=0.22)
    curves = {}
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        split = "Validation" if metric.startswith("val_") else "Training"
        axes.set(title=f"{split} {re.sub('[_/]', ' ', metric.removeprefix('val_'))}", xlabel="Step")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        for number, (label, run) in enumerate(runs.items()):
            steps, values = _curve(lines[label], metric)
            style = _LINE_STYLES[number // _COLOURS % len(_LINE_STYLES)]
            marker = "o" if len(steps) < 20 else None
            colour = f"C{number % _COLOURS}"
            (curves[label],) = axes.plot(steps, values, colour, linestyle=style, marker=marker, markersize=3)
            if steps and (step := run.exported_step()) is not None:
                axes.axvline(step, color=colour, linestyle=":", linewidth=1)
                axes.set_xlabel("Step (a dotted line marks the exported one)")
    if len(runs) > 1:
        # The default font lacks most scripts, and "$" would start a formula.
        labels = [console.printable(label).encode("ascii", "backslashreplace").decode() for label in runs]
        legend = figure.legend(curves.values(), labels, loc="lower left", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _panels(runs: Mapping[str, RunFolder]) -> list[str]:
    """The losses, then each task's main metric: on the validation rows, if the run has them."""
    first, main_metrics = [], []
    for run in runs.values():
        logged, record = run.final_metrics(), run.record()
        task = record.resume_invariants["task.name"] if record else None
        if task == "grpo":  # Its loss says nothing of how well it learns.
            first += [name for name in _GRPO_PANELS if name in logged]
            continue
        first += ["loss", "val_loss"] if "val_loss" in logged else ["loss"]
        names = TASKS[task].metrics if task else ()
        main_metrics += [each for name in names for each in (f"val_{name}", name) if each in logged][:1]
        if "val_reward" in logged:
            main_metrics.append("val_reward")
    return list(dict.fromkeys(first + main_metrics)) or ["loss"]


def _curve(lines: list[dict[str, Any]], metric: str) -> tuple[list[float], list[float]]:
    """A long run's steps are averaged in windows, or their noise would hide the other curves."""
    points = [line for line in lines if metric in line and "step" in line]
    width = len(points) // _MOST_POINTS + 1
    windows = [points[start : start + width] for start in range(0, len(points), width)]
    means = [sum(line[metric] for line in window) / len(window) for window in windows]
    return [window[-1]["step"] for window in windows], means
