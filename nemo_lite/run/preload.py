"""Imported once by the process that CPU ranks are forked from."""

import importlib
from contextlib import suppress

from nemo_lite.backends.runtime import import_megatron
from nemo_lite.errors import NemoLiteError

with suppress(NemoLiteError):  # each rank then meets it again, and reports it
    import_megatron()
    importlib.import_module("nemo_lite.run.fit")
