"""`nemo-lite bench rank`, as far as the CPU shows it: there the links' time is counted, but not spent."""

import re
import subprocess
import sys

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

from nemo_lite import NemoLiteError
from nemo_lite.bench import rank, waiting
from tests.models import FAMILIES, make_model


def test_one_process_times_a_job_of_two_nodes_and_leaves_nothing(tmp_path):
    model = make_model(tmp_path / "model", **FAMILIES["qwen3_moe"] | {"num_experts": 8})
    job = "trainer.devices=8 trainer.num_nodes=2 parallel.tp=2 parallel.gtp=2 parallel.ep=8"
    job += f" model.path={model} trainer.accelerator=cpu checkpoint.every_n_steps=1 cache_dir=cache"
    script = "import sys; from nemo_lite.bench import rank; rank.main(sys.argv[1:])"
    command = [sys.executable, "-c", script, *job.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "TP=2 GTP=2 DP=4 EP=8" in done.stdout
    assert float(re.search(r"RESULT simulated rank of 16: .* links take (\S+) s", done.stdout)[1]) > 0
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("parallel.tp=2", "Give the job's size"),
        ("trainer.devices=8 parallel.pp=2", "cannot simulate a pipeline"),
        ("trainer.devices=8 parallel.cp=2", "cannot simulate CP"),
        ("trainer.devices=8 parallel=auto", "In place of auto"),
    ],
)
def test_what_it_cannot_time_is_refused(overrides, said):
    with pytest.raises(NemoLiteError, match=said):
        rank.main(overrides.split())


def test_the_wait_compiles_for_an_h100():
    source = ASTSource(JITFunction(waiting._wait.fn), {"nanoseconds": "i32"})
    assert "globaltimer" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
