"""Post-training on Megatron-Core. The public API is `__all__`, `losses` and `plugins`."""

import importlib
from typing import TYPE_CHECKING, Any

from nemo_lite.support.errors import NemoLiteError, Preempted

if TYPE_CHECKING:
    from nemo_lite.commands.supervisor import RunResult, evaluate, predict, train
    from nemo_lite.config.compose import load_config
    from nemo_lite.training.datamodule import DataModule
    from nemo_lite.training.module import GPTModule
    from nemo_lite.training.strategy import MegatronStrategy

__all__ = [
    "DataModule",
    "GPTModule",
    "MegatronStrategy",
    "NemoLiteError",
    "Preempted",
    "RunResult",
    "evaluate",
    "load_config",
    "predict",
    "train",
]

# Megatron takes seconds to import, so each name is loaded at its first use.
_WITHOUT_MEGATRON = {
    "load_config": "config.compose",
    "train": "commands.supervisor",
    "evaluate": "commands.supervisor",
    "predict": "commands.supervisor",
    "RunResult": "commands.supervisor",
}
_WITH_MEGATRON = {
    "DataModule": "training.datamodule",
    "GPTModule": "training.module",
    "MegatronStrategy": "training.strategy",
}


def __getattr__(name: str) -> Any:
    if name in _WITH_MEGATRON:
        importlib.import_module("nemo_lite.backends.runtime").import_megatron()
    elif name not in _WITHOUT_MEGATRON:
        raise AttributeError(f"module 'nemo_lite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nemo_lite.{(_WITHOUT_MEGATRON | _WITH_MEGATRON)[name]}"), name)
