"""Read and edit the content of a model's config.json."""

import json
from typing import Any

from nemo_lite.families import KNOWN_AS


def with_known_type(config: dict[str, Any]) -> dict[str, Any]:
    """Kimi K2 is DeepSeek-V3 under a `model_type` that transformers does not know."""
    known = KNOWN_AS.get(config.get("model_type", ""))
    return config | {"model_type": known} if known else config


def full_text_config(config: dict[str, Any]) -> Any:
    """transformers' config of the language model, which adds the defaults. Its import takes seconds."""
    from transformers import CONFIG_MAPPING

    config = with_known_type(config)
    if config.get("model_type") not in CONFIG_MAPPING:
        return None
    whole = CONFIG_MAPPING[config["model_type"]].from_dict(with_special_floats(config))
    return whole.get_text_config(decoder=True)


def with_text_values(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    if config.get("text_config"):
        return config | {"text_config": config["text_config"] | values}
    return config | values


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model with a vision or an audio encoder names its text model's dtype a second time."""
    changed = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    text_config = config.get("text_config")
    return config | changed | ({"text_config": with_dtype(text_config, dtype)} if text_config else {})


def with_special_floats(config: dict[str, Any]) -> dict[str, Any]:
    """A copy for transformers' `from_dict`. JSON has no infinity, so config.json spells it as an object."""
    return json.loads(
        json.dumps(config), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )


def eos_ids(config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    return [] if value is None else value if isinstance(value, list) else [value]
