"""A run kept in one plain YAML file, which holds the same keys and group choices as a command line."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from nemo_lite.config.conf_folder import CONF_DIR, NAME_KEYS, ONE_CHOICE_GROUPS
from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError

# A class of the user's own starts from these choices, which bring no options of another class.
_EMPTY_CHOICES = {"loss": "custom", "logger": "none"}


@dataclass(frozen=True)
class RunFile:
    choices: dict[str, Any]  # By group, such as {"task": "dpo"}.
    values: dict[str, Any]  # By dotted key. They apply after the choices, and before the command line.

    @classmethod
    def read(cls, path: Path) -> "RunFile | None":
        """Returns None for a saved config or a file with a `defaults` list, which Hydra reads itself."""
        with path.open(encoding="utf-8-sig") as file:
            written = yaml.load(file, yaml.BaseLoader)  # This loader leaves every value as its text.
        if not isinstance(written, dict):
            raise NemoLiteError(f"{path} must hold lines of KEY: VALUE, such as `task: dpo`.")
        content: Any = OmegaConf.to_container(OmegaConf.load(path))
        required = {name for name, field in Settings.model_fields.items() if field.is_required()}
        if "defaults" in content or required <= content.keys():
            return None

        values: dict[str, Any] = {}
        for key, value in flattened(content):
            if key in values:
                raise NemoLiteError(f"{path} sets {key} twice.")
            values[key] = value
        # YAML would read the folder 2026_01 as the number 202601, and the revision 1.10 as 1.1.
        for key, as_written in flattened(written):
            if NAME_KEYS.fullmatch(key) and values.get(key) is not None:
                values[key] = as_written
        # `logger: {name: wandb}` picks a logger, while the dotted `logger.name` is that logger's option.
        return cls(_take_choices(values, has_dotted_logger_name="logger.name" in content), values)

    def overrides(self) -> dict[str, str]:
        """The choices as the command line would have them, by group."""
        return {group: f"{group}={_as_override(choice)}" for group, choice in self.choices.items()}


def flattened(content: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        dotted = prefix + str(key).lstrip("+")
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{dotted}.")
        else:
            yield dotted, value


def _take_choices(values: dict[str, Any], has_dotted_logger_name: bool) -> dict[str, Any]:
    """Removes the group choices from `values`, and returns them."""
    choices = {}
    for group in sorted(folder.name for folder in CONF_DIR.iterdir() if folder.is_dir()):
        choice = values.pop(group, {})
        if choice is None and group not in ONE_CHOICE_GROUPS:
            continue  # This is a heading whose keys are all commented out.
        if choice != {}:
            choices[group] = choice
        elif group in _EMPTY_CHOICES and f"{group}._target_" in values:
            choices[group] = _EMPTY_CHOICES[group]
        elif group in ONE_CHOICE_GROUPS and f"{group}.name" in values:
            if not (group == "logger" and has_dotted_logger_name):
                choices[group] = values.pop(f"{group}.name")
        elif group == "callbacks" and (callbacks := _take_callbacks(values)):
            choices[group] = callbacks
    return choices


def _take_callbacks(values: dict[str, Any]) -> list[str]:
    """A packaged callback is picked by `name`, as other choices are, or by giving it options."""
    if isinstance(name := values.get("callbacks.name"), str):
        del values["callbacks.name"]
        for key in [key for key in values if key.startswith("callbacks.") and key.count(".") == 1]:
            values[key.replace(".", f".{name}.")] = values.pop(key)
        return [name]
    names = dict.fromkeys(key.split(".")[1] for key in values if key.startswith("callbacks."))
    return [
        name
        for name in names
        if (CONF_DIR / f"callbacks/{name}.yaml").is_file() and f"callbacks.{name}._target_" not in values
    ]


def _as_override(choice: Any) -> str:
    if isinstance(choice, list):
        return f"[{','.join(map(_as_override, choice))}]"
    return "null" if choice is None else str(choice)
