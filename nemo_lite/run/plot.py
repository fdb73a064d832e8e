"""The loss curves of one run or of several, as a PNG."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.support import console, files

_PANELS = {"loss": "Training loss", "val_loss": "Validation loss"}
_LINE_STYLES = ("-", "--", ":", "-.")
_COLOURS = 10  # in matplotlib's cycle
_MOST_POINTS = 500


def save_plot(path: Path, runs: Mapping[str, RunFolder]) -> None:
    """`runs` by their labels. A lone run gets no legend."""
    from matplotlib.figure import Figure  # not pyplot, which has global state and wants a display

    lines = [run.metric_lines() for run in runs.values()]
    metrics = [name for name in _PANELS if any(name in line for run in lines for line in run)] or ["loss"]
    legend_height = 0.22 * len(runs) if len(runs) > 1 else 0
    figure = Figure(figsize=(5.5 * len(metrics), 4 + legend_height), dpi=110, layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        axes.set(title=_PANELS[metric], xlabel="Step")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        for number, run in enumerate(lines):
            steps, values = _curve(run, metric)
            style = _LINE_STYLES[number // _COLOURS % len(_LINE_STYLES)]
            marker = "o" if len(steps) < 20 else None
            axes.plot(steps, values, color=f"C{number}", linestyle=style, marker=marker, markersize=3)
    if len(runs) > 1:
        # The default font lacks most scripts, and "$" would start a formula.
        labels = [console.printable(label).encode("ascii", "backslashreplace").decode() for label in runs]
        legend = figure.legend(figure.axes[0].lines, labels, loc="outside lower left", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    with files.whole_file(path) as draft:
        figure.savefig(draft, format="png")


def _curve(lines: list[dict[str, Any]], metric: str) -> tuple[list[float], list[float]]:
    """A long run's steps are averaged in windows, or their noise would hide the other curves."""
    points = [line for line in lines if metric in line]
    width = len(points) // _MOST_POINTS + 1
    windows = [points[start : start + width] for start in range(0, len(points), width)]
    means = [sum(line[metric] for line in window) / len(window) for window in windows]
    return [window[-1]["step"] for window in windows], means
