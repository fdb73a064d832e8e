"""Whether the best value of `checkpoint.monitor` is the lowest or the highest."""

from typing import Any

from nemo_lite.task_specs import Direction, TaskSpec


def best_direction(monitor: str | None, mode: Any, task: TaskSpec) -> Direction:
    known = task.direction(monitor) if monitor and mode == "auto" else None
    return known or _direction_by_name(monitor, mode)


def took_worst_for_best(state: dict[str, Any], monitor: str | None, mode: Any, task: TaskSpec) -> bool:
    """The first release stored no direction. It guessed one from the name, and for some metrics wrongly."""
    taken = state.get("direction", _direction_by_name(monitor, mode))
    return bool(state.get("best_step")) and taken != best_direction(monitor, mode, task)


def _direction_by_name(monitor: str | None, mode: Any) -> Direction:
    if mode != "auto":
        return mode
    return "min" if str(monitor).endswith(("loss", "mse", "mae", "perplexity", "kl")) else "max"
