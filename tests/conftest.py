import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NEMO_LITE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_modifyitems(config, items):
    if gpu_tests := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        if torch.cuda.device_count() == 0:
            for item in gpu_tests:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
