"""Run transformers' Gated DeltaNet on its own torch code, and not on flash-linear-attention's kernels."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_DELTA_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def has_delta_rules(model: Any) -> bool:
    return any(hasattr(sys.modules[type(model).__module__], name) for name in _DELTA_RULES)


@contextmanager
def plain_delta_rules(model: Any) -> Iterator[None]:
    """transformers takes flash-linear-attention wherever it is installed, and 5.17 does so on a CPU too."""
    code = sys.modules[type(model).__module__]
    with ExitStack() as undo:
        for name in (name for name in _DELTA_RULES if hasattr(code, name)):
            undo.callback(setattr, code, name, getattr(code, name))
            setattr(code, name, inspect.unwrap(getattr(code, name)))
        yield
