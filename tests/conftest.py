import os
import re
import sys

import pytest

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

# `pytest -m quick` runs these, and CI runs them on the newest torch too. They are the parts that need no
# ranks, those that use torch's and Triton's private names, and gradients under each axis.
QUICK = re.compile(
    r"tests/(losses|tasks|data/rows|data/test_|data/tokens/test_(chat|rows|labels)|test_public_api|generation/test_kernels"
    r"|checkpoint/test_(format|resharding)|model/test_(pieces|log_probs|rows_apart)"
    r"|parallel/test_(layout|joining|all_reduce.*routed)|backends/test_kernels(\.py|_compile.*hopper)"
    r"|test_layouts.*\[(1-(sft|dpo|reward) (packed|lora)|2-dpo (sp|cp|pp|gtp|\w+ ep) pa))"
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NEMO_LITE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def no_leftover_process_group():
    """A user's own Trainer keeps its group. The next file, which may be any, must not find it."""
    yield
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if QUICK.match(item.nodeid):
            item.add_marker(pytest.mark.quick)
    if gpu_tests := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        if torch.cuda.device_count() == 0:
            for item in gpu_tests:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
