"""`config.yaml`: the resolved config of a run, which can be run again."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from nemo_lite.config.instantiate import escaped

# These go to a user's own code or service. What they take from the environment may be a key or a password.
_USERS_OPTIONS = ("rewards", "logger", "callbacks")
_FROM_ENVIRONMENT = "${oc.env:"


def as_yaml(config: DictConfig) -> str:
    return OmegaConf.to_yaml(
        _merge(OmegaConf.to_container(config), OmegaConf.to_container(config, resolve=True))
    )


def read_own_values(path: Path) -> dict[str, Any]:
    """A saved config, resolved, but without the groups whose secrets this environment may lack."""
    config: Any = OmegaConf.load(path)
    values: Any = OmegaConf.masked_copy(config, [key for key in config if key not in _USERS_OPTIONS])
    return OmegaConf.to_container(values, resolve=True)  # type: ignore[return-value]


def without_secrets(values: Any, saved: Any) -> Any:
    """Resolved values, but for those that the saved config leaves to the environment."""
    if isinstance(values, dict) and isinstance(saved, dict):
        return {key: without_secrets(value, saved.get(key)) for key, value in values.items()}
    return saved if _FROM_ENVIRONMENT in str(saved) else values


def _merge(written: Any, resolved: Any, may_be_secret: bool = False) -> Any:
    if isinstance(written, dict):
        return {
            key: _merge(value, resolved[key], may_be_secret or key in _USERS_OPTIONS)
            for key, value in written.items()
        }
    if may_be_secret and _FROM_ENVIRONMENT in str(written):
        return written
    # This stays an interpolation. Resolved, it would make a rerun in another folder log into this one.
    if isinstance(written, str) and "${output_dir}" in written:
        return written
    return escaped(resolved)
