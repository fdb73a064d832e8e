"""Imported once by the process that CPU ranks are forked from, so that no rank waits for these libraries."""

import atexit
import gc
import importlib
from contextlib import suppress

from nemo_lite.backends.runtime import import_megatron
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.quiet import quiet_libraries

_IMPORTED_BY_EVERY_RANK = ("nemo_lite.training.module", "nemo_lite.launch.ranks")

with suppress(NemoLiteError, ImportError), quiet_libraries():  # A rank meets the error again and reports it.
    import_megatron()
    for name in _IMPORTED_BY_EVERY_RANK:
        importlib.import_module(name)

# Otherwise each rank's collector would walk the libraries' objects, and so copy the pages that they share.
gc.freeze()
# Frozen objects are never freed, and Triton would then report its own as leaks when this process ends.
atexit.register(gc.unfreeze)
