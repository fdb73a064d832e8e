"""`config.yaml`: the resolved config of a run, which can be run again."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from nemo_lite.config.instantiate import escaped


def as_yaml(config: DictConfig) -> str:
    return OmegaConf.to_yaml(
        _merge(OmegaConf.to_container(config), OmegaConf.to_container(config, resolve=True))
    )


def _merge(written: Any, resolved: Any) -> Any:
    if isinstance(written, dict):
        return {key: _merge(value, resolved[key]) for key, value in written.items()}
    # This stays an interpolation. Resolved, it would make a rerun in another folder log into this one.
    if isinstance(written, str) and "${output_dir}" in written:
        return written
    return escaped(resolved)
