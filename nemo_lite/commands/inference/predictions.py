"""`predictions.jsonl`: each input row as it was, with the columns that `predict` adds."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.data.rows.table import Rows
from nemo_lite.support import console, files

_OUR_COLUMNS = ("prediction", "scores", "left_out")


def write_predictions(
    folder: RunFolder,
    rows: Rows,
    added: Iterable[dict[str, Any]],
    metrics: dict[str, float],
    more_columns: tuple[str, ...] = (),
) -> None:
    """`added` has each row's new columns, in the rows' order. `more_columns` names those beside the usual."""
    path = folder.path / "predictions.jsonl"
    folder.metrics.unlink(missing_ok=True)  # A job that goes on may have other answers than before, or none.
    lines = _lines(rows, added, _OUR_COLUMNS + more_columns)
    files.write_lines(path, (json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
    if metrics:
        write_metrics(folder, metrics)
    console.info(f"The predictions are in {path}")


def write_metrics(folder: RunFolder, metrics: dict[str, float]) -> None:
    files.write_text(folder.metrics, json.dumps(metrics) + "\n")
    console.info(console.describe(metrics))


def exact_match_metric(matches: list[float], row_count: int) -> dict[str, float]:
    """`matches` has a value for each row that has both an answer of its own and a prediction."""
    if 0 < len(matches) < row_count:
        console.warn(
            f"exact_match covers the {len(matches):,} of {row_count:,} rows that have both an answer and a "
            "prediction."
        )
    return {"test_exact_match": sum(matches) / len(matches)} if matches else {}


def best_of(scores: list[float | None], finish_reasons: list[Any], least: float | None) -> int | None:
    """The first of the finished samples that score highest. One that was cut off never wins."""
    able = {
        sample: score
        for sample, (score, reason) in enumerate(zip(scores, finish_reasons, strict=True))
        if score is not None and reason != "length" and (least is None or score >= least)
    }
    return max(able, key=able.__getitem__, default=None)


def _lines(rows: Rows, added: Iterable[dict[str, Any]], taken: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    renamed: dict[str, str] = {}
    for row, ours in zip(rows.with_faults(), added, strict=True):
        line = {}
        for name, value in row.original.items():
            free = name
            while free in taken or (free != name and free in row.original):
                free = renamed[name] = f"input_{free}"
            line[free] = value
        yield line | ours
    for name, free in renamed.items():
        console.info(f"The rows' own column {name} is kept as {free}.")
