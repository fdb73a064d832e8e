"""Build the callbacks and the logger that a config names."""

import inspect
from typing import Any

from lightning import Callback

from nemo_lite.config.instantiate import instantiate
from nemo_lite.config.schema import Settings
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


def build_part(key: str, options: dict[str, Any], kind: type) -> Any:
    """Lightning's classes store most arguments unchecked, and would fail on a bad one only in mid-run."""
    built = instantiate(key, options, kind)
    if type(built).__module__.startswith("lightning."):
        for name, parameter in inspect.signature(type(built)).parameters.items():
            for allowed in (int, float, int | None, float | None):
                is_wrong = name in options and not isinstance(options[name], allowed | int | float)
                if parameter.annotation == allowed and is_wrong:
                    raise NemoLiteError(f"{key}.{name} should be a number, not {options[name]!r}.")
    return built


def configured_callbacks(settings: Settings) -> list[Callback]:
    callbacks = []
    for name, options in settings.callbacks.items():
        if options:
            callbacks.append(callback := build_part(f"callbacks.{name}", options, Callback))
            monitor, mode = getattr(callback, "monitor", None), getattr(callback, "mode", None)
            better = settings.task.spec.direction(monitor) if isinstance(monitor, str) else None
            if {mode, better} == {"min", "max"}:
                console.warn(
                    f"callbacks.{name} has mode={mode}, so it takes the worst {monitor} for the best. "
                    f"Set callbacks.{name}.mode={better}."
                )
    return callbacks
