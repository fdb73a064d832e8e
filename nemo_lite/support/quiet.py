"""Hide the libraries' remarks that a user cannot act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.utils import tqdm

_LOGGER_LEVELS = {
    "megatron": logging.ERROR,
    "bitsandbytes": logging.ERROR,
    "torch.utils.cpp_extension": logging.ERROR,
    "lightning.pytorch.utilities.rank_zero": logging.WARNING,
    "lightning.fabric.utilities.rank_zero": logging.WARNING,
    "lightning.pytorch.accelerators.cuda": logging.WARNING,
}
_MESSAGES = (
    r".*LeafSpec",
    r".*Profiler clears events",
    r"TRITON_DEFAULT_FP_FUSION is unset",
    r"Defining your `__torch_function__` as a plain method",
    r".*torch\.jit\.",
    r".*(all_gather_into_tensor|reduce_scatter_tensor|_all_gather_base|_reduce_scatter_base).* is deprecated",
    r"GPU available but not used",
    r"The `srun` command is available",
    r"The number of training batches .* is smaller than the logging interval",
    r"Checkpoint directory .* exists and is not empty",
    r"Total length of .* across ranks is zero",
    r"You called `self\.log\(.*` but have no logger configured",
    r"torch\.distributed is disabled, unavailable or uninitialized",
    r"Detected an existing checkpoint",
    r"Found \d+ module\(s\) in eval mode",  # That is how transformers' layers turn dropout off.
    r"Triton is not supported on current platform",
    r"Attempting to run cuBLAS, but there was no current CUDA context",  # torch then sets one itself.
)


class NoHubBar(tqdm):
    """A hidden progress bar, for small files. The hub draws its bars even with nothing to download."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@contextmanager
def quiet_libraries(keep_lightning_log: bool = False) -> Iterator[None]:
    levels = {name: logging.getLogger(name).level for name in _LOGGER_LEVELS}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(megatron|transformer_engine|fla)\b")
        for message in _MESSAGES:
            warnings.filterwarnings("ignore", message)
        for name, level in _LOGGER_LEVELS.items():
            if not (keep_lightning_log and name.startswith("lightning.")):
                logging.getLogger(name).setLevel(level)
        try:
            yield
        finally:
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
