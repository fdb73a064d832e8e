"""Every task on the GPU. Its error may be twice that of transformers in the same precision.

Several NCCL ranks share the one GPU.
"""

from unittest.mock import Mock

import pytest

from tests.backends.interpreter import attention
from tests.models import FAMILIES, WITH_TOWERS
from tests.parity import prepare, run_checks, summary
from tests.rows import TASKS, make_rows
from tests.test_layouts import MIXTURES, MODELS, OPTIONS

pytestmark = pytest.mark.gpu

MODEL = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.03}
TIED, QWEN2, QWEN3 = {"tie_word_embeddings": True}, {"model_type": "qwen2"}, {"model_type": "qwen3"}
WIDE_HEADS = {"head_dim": 128}
OTHER_HEADS = {"head_dim": 96}  # These attend through cuDNN or FlashAttention however short the rows are.
MOE = {
    name: config
    | {"intermediate_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    for name, config in FAMILIES.items()
}
# Their heads are of the published sizes.
DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "head_dim": 256}
DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN3_5, QWEN3_5_MOE = WITH_TOWERS["qwen3_5"] | DELTA_NET, MOE["qwen3_5_moe_text"] | DELTA_NET
GEMMA3 = WITH_TOWERS["gemma3"] | {"head_dim": 256}
GPT_OSS = MOE["gpt_oss"] | {"head_dim": 64}
GEMMA4 = MOE["gemma4_moe"] | {"head_dim": 256, "global_head_dim": 512, "qk_gain": 0.4}
WINDOW = {"model_type": "mistral", "sliding_window": 20}
EP, BALANCE, NF4 = "parallel.ep=2", "model.router_aux_loss_coef=0.5", "peft=lora model.quantize=nf4"
PADDED, TORCH = "data.padding_free=false", "model.backend=torch"
TP_CP, PP, GTP = "parallel.tp=2 parallel.cp=2", "parallel.pp=2", "parallel.gtp=2"
OWN_NORM = f"data.micro_batch_tokens={2**22}"  # a small budget takes Transformer Engine's norm
NO_OVERLAP = "parallel.overlap_grad_reduce=false"
DELAYED, BLOCKWISE = (f"precision=fp8 precision.scaling={kind}" for kind in ("delayed", "blockwise"))

# A multiple of 16, but after TP and CP have split it a rank would hold 92 tokens, which FP8 kernels refuse.
ROW_OF_368 = {"prompt": [7, 8, 9, 10] * 42, "completion": [11, 12, 13, 14, 15] * 40}

# name: (ranks, [(task, overrides, model)])
GROUPS = {
    "tasks": (1, [(task, form, TIED) for task in TASKS for form in ("", PADDED)]),
    "cudnn": (1, [(task, form, OTHER_HEADS) for task in TASKS for form in ("", PADDED)]),
    "families": (
        1,
        [
            *((task, "", MOE[family]) for task, family in zip(TASKS, MIXTURES, strict=True)),
            ("dpo", f"{TORCH} {BALANCE} model.recompute=full", MOE["qwen3_moe"] | WIDE_HEADS),
            ("sft", "precision=fp8", MOE["qwen2_moe"]),
            ("sft", "peft=lora peft.rank=4", MOE["qwen3_moe"]),
            ("sft", f"{TORCH} {NF4}", MOE["granitemoe"]),
            ("dpo", NF4, QWEN2),
            ("dpo", "", WINDOW),
            ("sft", TORCH, OTHER_HEADS | WINDOW),
        ],
    ),
    "delta_nets": (
        1,
        [
            ("sft", "", QWEN3_5),
            ("dpo", f"{TORCH} model.recompute=full", QWEN3_5_MOE),
            ("sft", "precision=fp8", QWEN3_5),
            ("reward", f"{TORCH} {NF4} {PADDED}", QWEN3_5),
        ],
    ),
    "gemma_and_gpt_oss": (
        1,
        [
            ("sft", "", GEMMA3),
            ("dpo", "precision=fp8", GEMMA3),
            # Gemma 4's scores have no scale. The larger these gains, the more they magnify rounding.
            *(("dpo", TORCH, GEMMA4 | {"qk_gain": gain}) for gain in (None, 0.4, 1.0)),
            ("dpo", BALANCE, GPT_OSS),
            ("sft", f"{TORCH} {NF4}", GPT_OSS),
        ],
    ),
    "gemma_and_gpt_oss_split": (
        4,
        [("sft", f"{TP_CP} {EP}", GEMMA4), ("dpo", f"{TP_CP} {EP}", GPT_OSS), ("sft", TP_CP, GEMMA3)],
    ),
    "ep": (
        2,
        [("sft", EP, MOE["qwen3_moe"]), ("dpo", f"parallel.expert_tp=2 peft=lora {BALANCE}", MOE["mixtral"])],
    ),
    "ep_with_others": (
        4,
        [
            ("sft", f"{EP} parallel.tp=2", MOE["qwen2_moe"]),
            ("dpo", f"{EP} {PP}", MOE["glm4_moe"]),
            ("sft", "parallel.ep=4 model.recompute=1", MOE["qwen2_moe"] | MODELS["top1"]),
        ],
    ),
    "torch": (1, [(task, f"{TORCH} {form}", {}) for task in TASKS for form in ("", PADDED)]),
    "options": (
        1,
        [
            ("sft", "", QWEN2),
            ("sft", "loss=dft", QWEN2),
            ("sft", OWN_NORM, TIED),
            ("dpo", f"{OWN_NORM} model.recompute=full", {}),
            ("dpo", "", QWEN3),
            ("sft", "", {"pad_token_id": ord("a")}),
            ("dpo", "precision=fp32", {}),
            ("dpo", "model.recompute=full", {}),
            ("sft", "model.recompute=selective", {}),
            ("sft", "precision=fp8", TIED),
            ("dpo", "precision=fp8 model.recompute=full", {}),
            ("sft", "precision=fp8 model.recompute=selective", QWEN2),
            ("sft", f"precision=fp8 {OPTIONS['frozen']}", QWEN2),
            ("sft", DELAYED, {}),
            ("seq_cls", BLOCKWISE, {}),
            ("sft", "peft=lora precision=fp8", {}),
            ("sft", f"peft=lora {TORCH} model.recompute=full", {}),
            *((task, "peft=lora", QWEN2) for task in TASKS),
        ],
    ),
    "two_ranks": (
        2,
        [
            *((task, PP, TIED) for task in TASKS),
            ("sft", f"{PP} {DELAYED}", {}),
            ("dpo", f"{PP} peft=lora model.recompute=full", {}),
            ("sft", NO_OVERLAP, TIED),
            ("dpo", "optim.offload=true optim.moments=bf16 model.recompute=1", TIED),
            ("sft", f"{PP} {OWN_NORM}", TIED),
            ("dpo", "parallel.tp=2", QWEN3),
            ("sft", "parallel.tp=2 parallel.sequence_parallel=false peft=lora", {}),
            ("dpo", f"parallel.cp=2 {TORCH}", {}),
            ("sft", f"parallel.tp=2 {TORCH} {NO_OVERLAP}", TIED),
            ("sft", "parallel.cp=2", WINDOW),
        ],
    ),
    "tp_sp_cp": (
        4,
        [
            *((task, TP_CP, {}) for task in TASKS),
            ("reward", f"{TP_CP} {PADDED}", {}),
            ("sft", f"{TP_CP} {OWN_NORM}", {}),
            ("dpo", f"{TP_CP} peft=lora", {}),
            ("sft", f"{TP_CP} precision=fp8", {}),
            ("sft", f"{TP_CP} {DELAYED}", {}),
            ("sft", f"{TP_CP} {BLOCKWISE}", {}),
            ("sft", f"{TP_CP} {PADDED} precision=fp8", {}),  # on ROW_OF_368
        ],
    ),
    "gtp": (
        4,
        [
            ("sft", f"{GTP} +parallel.groups.gtp=[[0,1],[2,3]]", TIED),
            ("sft", f"{GTP} +parallel.groups.gtp=[[0,2],[1,3]]", TIED),
            *((task, f"{GTP} parallel.tp=2", QWEN2) for task in TASKS),
            ("dpo", f"{GTP} {PP} model.recompute=full", {}),
            ("dpo", f"{GTP} {NO_OVERLAP}", {}),
            ("sft", f"{GTP} {OWN_NORM}", {}),
            ("sft", f"{GTP} {TORCH}", {}),
            ("sft", f"{GTP} precision=fp8", {}),
        ],
    ),
    "gtp_with_frozen_weights": (
        2,
        [
            ("dpo", f"{GTP} peft=lora", QWEN2),
            ("sft", f"{GTP} peft=lora {TORCH}", TIED),
            ("sft", f"{GTP} peft=lora precision=fp8", {}),
            ("sft", f"{GTP} {NF4} model.recompute=full", {}),
            ("sft", f"{GTP} {OPTIONS['frozen']}", {}),
            ("dpo", f"{GTP} {OPTIONS['frozen']} {TORCH} {NO_OVERLAP}", TIED),
        ],
    ),
}


def on_gpu(ranks):
    return f"trainer.accelerator=gpu trainer.devices={str([0] * ranks).replace(' ', '')}"


def assert_all_match(checks):
    reports = run_checks(checks).items()
    failures = [f"{name}: {summary(r)}" for name, r in reports if isinstance(r, str) or not r.passed]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("group", GROUPS)
def test_gradients_equal_transformers(group, tmp_path):
    ranks, cases = GROUPS[group]
    checks = {}
    for number, (task, overrides, model) in enumerate(cases):
        common = f"{on_gpu(ranks)} data.micro_batch_tokens=512 cache_dir={tmp_path}/cache{number}"
        padded_fp8 = PADDED in overrides and "fp8" in overrides
        rows = [ROW_OF_368] if padded_fp8 else make_rows(task, count=9, longest=60)
        name = f"{task} {overrides} {model}"
        checks[name] = prepare(tmp_path / str(number), task, f"{common} {overrides}", MODEL | model, rows)
    assert_all_match(checks)


def test_a_step_that_uses_both_attention_kernels(tmp_path, monkeypatch):
    from nemo_lite.backends import te_attention

    ours, cudnn = Mock(wraps=attention.attend), Mock(wraps=te_attention._Cudnn.apply)
    monkeypatch.setattr(attention, "attend", ours)
    monkeypatch.setattr(te_attention._Cudnn, "apply", cudnn)
    rows = make_rows("dpo", count=5, longest=60)
    rows.append({"prompt": [7, 8, 9, 10] * 1100, "chosen": [11, 12, 13] * 9, "rejected": [14, 15] * 9})
    overrides = f"{on_gpu(1)} data.micro_batch_tokens=512 cache_dir={tmp_path}/cache"
    model = MODEL | {"max_position_embeddings": 8192}
    assert_all_match({"dpo": prepare(tmp_path, "dpo", overrides, model, rows)})
    assert {len(call.args[0]) > 4400 for call in ours.call_args_list} == {False}
    assert {len(call.args[0]) > 4400 for call in cudnn.call_args_list} == {True}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_long_row_on_the_torch_back_end(tmp_path, ranks):
    """Its spans go to cuDNN, also under CP."""
    rows = [{"prompt": [7, 8, 9, 10] * 2150, "chosen": [11, 12, 13] * 9, "rejected": [14, 15] * 9}]
    overrides = f"{on_gpu(ranks)} parallel.cp={ranks} {TORCH} cache_dir={tmp_path}/cache"
    model = MODEL | WIDE_HEADS | {"max_position_embeddings": 16384}
    assert_all_match({"dpo": prepare(tmp_path, "dpo", overrides, model, rows)})
