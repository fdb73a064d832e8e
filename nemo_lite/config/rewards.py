"""The entries of the open map `rewards`."""

import math
from dataclasses import dataclass
from typing import Any

from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError

BUILT_IN = ("math", "exact_match", "think_format", "overlong", "tool_calls")


@dataclass(frozen=True)
class RewardEntry:
    """It has either a `function` or a `model`."""

    key: str
    function: str | None  # An import path, or one of `BUILT_IN`.
    model: str | None
    weight: float
    options: dict[str, Any]


def reward_entries(settings: Settings) -> list[RewardEntry]:
    """In the config's order, without those that null has turned off."""
    return [_entry(key, value) for key, value in settings.rewards.items() if value is not None]


def _entry(key: str, value: str | dict[str, Any]) -> RewardEntry:
    options: dict[str, Any] = {"function": value} if isinstance(value, str) else dict(value)
    function, model = options.pop("function", None), options.pop("model", None)
    weight = options.pop("weight", 1)
    if function is None and model is None and key in BUILT_IN:
        function = key
    if function is not None and model is not None:  # A function that asks a judge may take the judge's name.
        options["model"], model = model, None
    if type(weight) not in (int, float) or not math.isfinite(weight):
        raise NemoLiteError(f"rewards.{key}.weight cannot be {weight!r}: it should be a number.")
    named = model if function is None else function
    if not named or not isinstance(named, str):
        raise NemoLiteError(
            f"rewards.{key} needs a function or a model, as in '+rewards.{key}={{function:my_module.{key}}}' "
            f"or '+rewards.{key}={{model:runs/reward}}'."
        )
    if function is not None and function not in BUILT_IN:
        parts = function.split(".")
        if len(parts) < 2 or not all(map(str.isidentifier, parts)):
            raise NemoLiteError(
                f"rewards.{key}={function} is no import path, such as my_module.{key}, and none of the "
                f"built-in rewards: {', '.join(BUILT_IN)}. A reward model is "
                f"'+rewards.{key}={{model:FOLDER}}'."
            )
    return RewardEntry(key, function, model, float(weight), options)
