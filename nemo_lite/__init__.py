"""Post-training on Megatron-Core. The public API is `__all__`, `losses` and `plugins`."""

import importlib
from typing import TYPE_CHECKING, Any

from nemo_lite.errors import NemoLiteError

if TYPE_CHECKING:
    from nemo_lite.config.compose import load_config
    from nemo_lite.data.datamodule import DataModule
    from nemo_lite.module import GPTModule
    from nemo_lite.parallel.strategy import MegatronStrategy
    from nemo_lite.run.supervisor import train

__all__ = ["DataModule", "GPTModule", "MegatronStrategy", "NemoLiteError", "load_config", "train"]

# Megatron takes seconds to import, so each name is loaded at its first use.
_LIGHT = {"load_config": "config.compose", "train": "run.supervisor"}
_NEED_MEGATRON = {
    "DataModule": "data.datamodule",
    "GPTModule": "module",
    "MegatronStrategy": "parallel.strategy",
}


def __getattr__(name: str) -> Any:
    if name in _NEED_MEGATRON:
        importlib.import_module("nemo_lite.backends.runtime").import_megatron()
    elif name not in _LIGHT:
        raise AttributeError(f"module 'nemo_lite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nemo_lite.{(_LIGHT | _NEED_MEGATRON)[name]}"), name)
