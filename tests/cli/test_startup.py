import gc
import os
import subprocess
import sys

import pytest

from nemo_lite.support.startup import few_full_collections, without_extras

# Megatron imports more when it checks its first config.
SCRIPT = """
import sys
from nemo_lite.backends.runtime import import_megatron

import_megatron()
from megatron.core.transformer import TransformerConfig

TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
print([name for name in ("fla", "wandb", "torch._inductor.lowering") if name in sys.modules])
"""


def test_megatron_comes_without_the_libraries_that_no_run_needs():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert run.stdout == "[]\n"


def test_a_caller_finds_its_process_as_it_was(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    before = gc.get_threshold(), dict(os.environ)
    with pytest.raises(ImportError), few_full_collections(), without_extras("colorsys", "sys"):
        import colorsys
    import colorsys  # noqa: F401

    assert (gc.get_threshold(), os.environ) == before and sys.modules["sys"] is sys
