"""`config.yaml`: the resolved config of a run, which can be run again."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from nemo_lite.config.instantiate import escaped

# These go to a user's own code or service. What they take from the environment may be a key or a password.
USERS_OPTIONS = ("rewards", "logger", "callbacks")


def as_yaml(config: DictConfig) -> str:
    return OmegaConf.to_yaml(
        _merge(OmegaConf.to_container(config), OmegaConf.to_container(config, resolve=True))
    )


def _merge(written: Any, resolved: Any, may_be_secret: bool = False) -> Any:
    if isinstance(written, dict):
        return {
            key: _merge(value, resolved[key], may_be_secret or key in USERS_OPTIONS)
            for key, value in written.items()
        }
    if may_be_secret and "${oc.env:" in str(written):
        return written
    # This stays an interpolation. Resolved, it would make a rerun in another folder log into this one.
    if isinstance(written, str) and "${output_dir}" in written:
        return written
    return escaped(resolved)
