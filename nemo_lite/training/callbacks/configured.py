"""Build the callbacks and the logger that a config names."""

import inspect
from datetime import timedelta
from typing import Any

from lightning import Callback

from nemo_lite.checkpoint.direction import check_mode
from nemo_lite.config.instantiate import instantiate
from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError

# This maps a parameter's annotation to the other types that a config may give it, and to the words for an
# error message. A dict is allowed where it may name a `_target_` that makes the value.
_EXPECTED: dict[type, tuple[Any, str]] = {
    int: (int | float, "a number"),
    float: (int | float, "a number"),
    str: (int | float | dict | None, "text"),
    timedelta: (dict, "a duration, such as {_target_: datetime.timedelta, minutes: 30}"),
}


def build_checked(key: str, options: dict[str, Any], kind: type) -> Any:
    """Lightning's classes store most arguments unchecked, and would fail on a bad one only in mid-run."""
    built = instantiate(key, options, kind)
    if type(built).__module__.startswith("lightning."):
        for name, parameter in inspect.signature(type(built)).parameters.items():
            if name in options:
                _check_type(f"{key}.{name}", options[name], parameter.annotation)
    return built


def _check_type(key: str, value: Any, annotation: Any) -> None:
    for kind, (allowed, description) in _EXPECTED.items():
        if annotation in (kind, kind | None) and not isinstance(value, annotation | allowed):
            raise NemoLiteError(f"{key} should be {description}, not {value!r}.")


def configured_callbacks(settings: Settings) -> list[Callback]:
    callbacks = []
    for name, options in settings.callbacks.items():
        if options:
            callbacks.append(callback := build_checked(f"callbacks.{name}", options, Callback))
            monitor, mode = getattr(callback, "monitor", None), getattr(callback, "mode", None)
            check_mode(f"callbacks.{name}.mode", monitor, mode, settings.task.spec)
    return callbacks
