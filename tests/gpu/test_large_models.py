"""Latent attention with heads of the published sizes, and interleaved pipelines over NCCL."""

import pytest

from tests.gpu import test_generation
from tests.gpu.test_layouts import EP, GTP, MOE, NF4, NO_OVERLAP, PP, TORCH, assert_all_match, on_gpu
from tests.models import FAMILIES
from tests.parity import prepare
from tests.rows import make_rows

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 256, "initializer_range": 0.03, "max_position_embeddings": 8192}
LATENT = WIDE | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
DEEPSEEK = MOE["deepseek_v3"] | LATENT | {"q_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK["rope_scaling"] = DEEPSEEK["rope_scaling"] | {"original_max_position_embeddings": 1024}
GLM = MOE["glm4_moe_lite"] | LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256}
FIVE, VPP, CP = {"num_hidden_layers": 5}, f"{PP} parallel.vpp=2", "parallel.cp=2"
LLAMA = WIDE | FIVE | {"tie_word_embeddings": True}
# Transformer Engine's back end leaves a row of this length to cuDNN.
LONG = [{"prompt": [7, 8, 9, 10] * 1100, "chosen": [11, 12, 13] * 9, "rejected": [14, 15] * 9}]

# name: (ranks, [(task, overrides, model)]). A group keeps one task, so that its cases share their kernels.
GROUPS = {
    "deepseek": (1, [("sft", each, DEEPSEEK) for each in ("", "precision=fp8", f"{TORCH} {NF4}")]),
    "glm": (1, [("dpo", "model.recompute=selective", GLM)]),
    "long": (1, [("dpo", "", DEEPSEEK)]),
    "cp": (2, [("sft", each, DEEPSEEK) for each in (f"{CP} {TORCH}", CP)]),
    "tp_gtp": (2, [("sft", each, DEEPSEEK) for each in (f"parallel.tp=2 {EP}", GTP)]),
    "vpp": (
        2,
        [("sft", f"{VPP} {each}", LLAMA) for each in (NO_OVERLAP, "precision=fp8 data.global_batch_size=1")],
    ),
}


@pytest.mark.parametrize("group", GROUPS)
def test_gradients_equal_transformers(group, tmp_path):
    (ranks, cases), checks = GROUPS[group], {}
    for number, (task, overrides, model) in enumerate(cases):
        common = f"{on_gpu(ranks)} data.micro_batch_tokens=256 cache_dir={tmp_path}/cache{number}"
        rows = LONG if group == "long" else make_rows(task, count=9, longest=60)
        checks[f"{task} {overrides}"] = prepare(
            tmp_path / str(number), task, f"{common} {overrides}", model, rows
        )
    assert_all_match(checks)


@pytest.mark.parametrize("overrides", ["", "peft=lora"])
def test_generation_from_the_latent_cache(tmp_path, overrides, monkeypatch):
    sizes = {key: value for key, value in DEEPSEEK.items() if key.endswith(("_rank", "_head_dim"))}
    monkeypatch.setitem(FAMILIES, "latent", FAMILIES["deepseek_v3"] | sizes | {"rope_scaling": None})
    test_generation.test_log_probabilities_are_within_twice_transformers_own_error(
        tmp_path, "latent", overrides, monkeypatch
    )
