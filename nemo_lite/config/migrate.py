"""What a stored config or checkpoint means when it lacks a key that was added later.

Such a key has a default in the schema, which says what the product did before the key existed.
"""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic_core import to_jsonable_python

from nemo_lite.config.schema import config_keys


def old_meaning(dotted_key: str) -> Any:
    """The schema's default for the key, as JSON. None if the key has no default, or is not in the schema."""
    field = config_keys().get(dotted_key)
    if field is None or field.is_required():
        return None
    return to_jsonable_python(field.get_default(call_default_factory=True))


def add_missing_keys(config: DictConfig, packaged: Path) -> None:
    """Write each missing key's old meaning into a stored config. `packaged` is the folder `conf/`."""
    for dotted_key, field in config_keys().items():
        group, _, key = dotted_key.rpartition(".")
        section = config.get(group) if group else config
        if field.is_required() or not isinstance(section, DictConfig) or key in section:
            continue
        # A section with a name, such as peft=none, has only the options of that choice's file.
        choice = packaged / group / f"{section.get('name')}.yaml"
        if "name" not in section or (choice.is_file() and key in OmegaConf.load(choice)):
            with open_dict(section):
                section[key] = old_meaning(dotted_key)
