"""Whether the best value of a monitored metric is the lowest or the highest."""

import re
from typing import Any

from nemo_lite.config.task_specs import Direction, TaskSpec
from nemo_lite.support.errors import NemoLiteError

_LOWER_IS_BETTER = {"loss", "perplexity", "ppl", "nll", "kl", "mse", "rmse", "mae", "error", "wer", "cer"}


def best_direction(monitor: str | None, mode: Any, task: TaskSpec) -> Direction:
    if monitor is None or mode != "auto":
        return _direction_in_version_0_1(monitor, mode)
    is_an_error = _LOWER_IS_BETTER.intersection(re.findall("[a-z]+", monitor.lower()))
    return task.direction(monitor) or ("min" if is_an_error else _direction_in_version_0_1(monitor, mode))


def check_mode(key: str, monitor: Any, mode: Any, task: TaskSpec) -> None:
    """`key` is what the message calls the mode."""
    better = task.direction(monitor) if isinstance(monitor, str) else None
    if (mode, better) in (("min", "max"), ("max", "min")):
        raise NemoLiteError(f"{key}={mode} would take the worst {monitor} for the best. Set {key}={better}.")


def took_worst_for_best(state: dict[str, Any], monitor: str | None, mode: Any, task: TaskSpec) -> bool:
    """Version 0.1 guessed the direction from a metric's name, and for some metrics it guessed wrong."""
    taken = state.get("direction", _direction_in_version_0_1(monitor, mode))
    return bool(state.get("best_step")) and taken != best_direction(monitor, mode, task)


def _direction_in_version_0_1(monitor: str | None, mode: Any) -> Direction:
    if mode != "auto":
        return mode
    return "min" if str(monitor).endswith(("loss", "mse", "mae", "perplexity", "kl")) else "max"
