"""What shortens a process's start. The libraries make over a million objects when imported."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_YOUNG_COLLECTIONS_PER_FULL_ONE = 300  # Python's own number is 10.


@contextmanager
def few_full_collections() -> Iterator[None]:
    """Python would walk all objects each time that they have grown by a quarter, which takes seconds."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], max(before[2], _YOUNG_COLLECTIONS_PER_FULL_ONE))
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def without_extras(*packages: str) -> Iterator[None]:
    """What is imported in this block finds none of these optional packages, and compiles no function.

    One `@torch.compile` is enough to import the whole compiler, even if its function is never called.
    """
    with ExitStack() as undo:
        for name in set(packages) - sys.modules.keys():
            sys.modules[name] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, name)
        if "TORCHDYNAMO_DISABLE" not in os.environ:
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
            undo.callback(os.environ.pop, "TORCHDYNAMO_DISABLE")
        yield
