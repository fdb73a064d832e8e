"""Imported once by the process that CPU ranks are forked from, so that no rank waits for these libraries."""

import atexit
import gc
import importlib
from contextlib import suppress

from nemo_lite.backends.runtime import import_megatron
from nemo_lite.support.errors import NemoLiteError

with suppress(NemoLiteError):  # Each rank then meets the error again, and reports it.
    import_megatron()
    importlib.import_module("lightning")

# Otherwise each rank's collector would walk the libraries' objects, and so copy the pages that they share.
gc.freeze()
# Frozen objects are never freed, and Triton would then report its own as leaks when this process ends.
atexit.register(gc.unfreeze)
