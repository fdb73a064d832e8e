"""The starting points for real jobs, planned against their models' shapes, and the SLURM script."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from nemo_lite import load_config
from nemo_lite.bench.workload import SHAPES
from nemo_lite.commands import plan
from nemo_lite.commands.plan.ranking import Ranking
from nemo_lite.commands.plan.run import with_overrides
from nemo_lite.config.conf_folder import CONF_DIR
from tests.settings import settings_for
from tests.test_plan import model_folder, planned, rows_file

SCRIPT = Path(__file__).parents[2] / "recipes" / "two_nodes.sbatch"
SHAPE_OF = {
    "meta-llama/Llama-3.1-8B-Instruct": SHAPES["8b"],
    "Qwen/Qwen3-30B-A3B": SHAPES["moe-30b"],
    "Qwen/Qwen3-1.7B": SHAPES["qwen3"],
    "Qwen/Qwen3-8B": SHAPES["qwen3-8b"],
    "Qwen/Qwen2.5-1.5B-Instruct": SHAPES["qwen3"]
    | {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960}
    | {"num_attention_heads": 12, "num_key_value_heads": 2},
    "zai-org/GLM-4.7-Flash": SHAPES["glm-4.7-flash"],
}
JOBS = sorted(file.stem for file in CONF_DIR.glob("experiment/*.yaml") if "model" in OmegaConf.load(file))
GPU_GIB = {"qlora_8b_24gb": 22}  # That is what a card of 24 GB offers. The others are for an H100.


@pytest.mark.parametrize("name", JOBS)
def test_a_job_fits_its_gpus_with_rows_of_full_length(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    settings = settings_for(f"experiment={name}")
    length, shape = settings.data.max_length, SHAPE_OF[settings.model.path]
    answers = ("chosen", "rejected") if settings.task.name == "dpo" else ("completion",)
    rows = [
        {"prompt": [number]} | {answer: [id_] * (length - 1) for id_, answer in enumerate(answers)}
        for number in range(settings.data.global_batch_size)
    ]
    if name == "grpo_math":
        rows = [{"question": f"{number:400}?", "answer": "#### 3"} for number in range(len(rows) * 2)]
    given = [
        model_folder(tmp_path / "model", max_position_embeddings=40960, **shape),
        rows_file(tmp_path, rows),
    ]
    if teacher := settings.model.teacher:
        model_folder(tmp_path / "teacher", max_position_embeddings=40960, **SHAPE_OF[teacher])
        given.append(f"model.teacher={tmp_path / 'teacher'}")
    plan.main(load_config([f"experiment={name}", *given]), GPU_GIB.get(name))
    shown = capsys.readouterr()
    assert "It fits" in shown.out and "Warning" not in shown.err


@pytest.mark.parametrize("name", [name for name in JOBS if name.endswith(("gpus", "nodes"))])
def test_a_job_on_several_gpus_has_the_plans_first_layout(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shape = SHAPE_OF[settings_for(f"experiment={name}").model.path]
    shipped = [f"experiment={name}", model_folder(tmp_path / "m", max_position_embeddings=40960, **shape)]
    run, machine = planned(*shipped, "data.micro_batch_tokens=null")
    first, *_ = Ranking(run, machine).choices({}, keeps_recompute=False)
    assert with_overrides(run.prepared.settings, first.overrides) == settings_for(*shipped)


def test_the_slurm_script_asks_for_the_ranks_of_its_experiment_and_passes_a_failure_on(tmp_path):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/bash\nprintf "%s\\n" "$@"\nexit 3\n')
    srun.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    given = ["data.train=my chats.jsonl", "output_dir=/shared/sft"]
    job = subprocess.run(["bash", SCRIPT, *given], env=environment, capture_output=True, text=True)
    words = job.stdout.splitlines()
    settings = settings_for(*words[words.index("train") + 1 :])
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\d+)$", SCRIPT.read_text(), re.MULTILINE))
    assert int(asked["nodes"]) == settings.trainer.num_nodes == 2
    assert int(asked["ntasks-per-node"]) == int(asked["gpus-per-node"]) == settings.trainer.devices
    assert (settings.data.train, settings.resume, job.returncode) == (["my chats.jsonl"], "auto", 3)
