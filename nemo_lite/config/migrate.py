"""What a stored config or checkpoint means when it lacks a key that was added later.

Such a key has a default in the schema, which says what the product did before the key existed.
"""

from typing import Any

from omegaconf import DictConfig, open_dict
from pydantic_core import to_jsonable_python

from nemo_lite.config.conf_folder import packaged
from nemo_lite.config.schema import Settings, config_keys


def old_meaning(dotted_key: str) -> Any:
    """The schema's default for the key, as JSON. None if the key has no default, or is not in the schema."""
    if dotted_key == "loss._target_":  # SFT had one loss, and stored no name for it.
        return "nemo_lite.losses.NLLLoss"
    field = config_keys().get(dotted_key)
    if field is None or field.is_required():
        return None
    return to_jsonable_python(field.get_default(call_default_factory=True))


def add_missing_keys(config: DictConfig) -> None:
    """Write each missing key's old meaning into a stored config."""
    if config.get("loss") == {}:
        with open_dict(config):
            config.loss._target_ = old_meaning("loss._target_")
    for dotted_key, field in config_keys().items():
        group, _, key = dotted_key.rpartition(".")
        if group and group not in config and not Settings.model_fields[group].is_required():
            with open_dict(config):
                config[group] = {}
        section = config.get(group) if group else config
        if field.is_required() or not isinstance(section, DictConfig) or key in section:
            continue
        # A key that the packaged file omits stays out, such as LoRA's options under peft=none.
        choice = packaged(f"{group}/{section.get('name', 'default')}") if group else None
        if choice is None or key in choice:
            with open_dict(section):
                section[key] = old_meaning(dotted_key)
