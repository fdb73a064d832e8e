"""Tiny models of families that differ in the ways that matter to the transformers back end."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_lite.commands.verify.check import Check
from nemo_lite.hf.any_model.skeleton import auto_class
from nemo_lite.hf.source import TINY_MODEL
from nemo_lite.launch.hardware import Hardware
from tests.models import write_rows
from tests.rows import make_rows
from tests.settings import settings_for

BACKEND = "model.backend=transformers"
_TOKENS = {"vocab_size": 264, "pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
}
_GQA = {"num_key_value_heads": 2}
_WINDOWS = _GQA | {
    "head_dim": 16,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
# The last two layers read the keys of the first two, and each layer has an embedding of its own.
_SMALL_GEMMA = _WINDOWS | {
    "num_hidden_layers": 4,
    "layer_types": 2 * _WINDOWS["layer_types"],
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": 264,
    "final_logit_softcapping": 5.0,
}

FAMILIES = {
    "llama": _GQA | {"tie_word_embeddings": True},
    "qwen3_moe": _GQA | _EXPERTS | {"num_experts": 4, "head_dim": 16},
    # Learned positions, and weights that are stored as [inputs, outputs].
    "gpt2": {},
    "gpt_neox": {},  # transformers renames its head as it loads it.
    "bloom": {},  # ALiBi, in an attention of its own.
    "ctrl": {"dff": 128},  # Its MLP's layers have numbers for names.
    "exaone": _GQA,  # transformers renames its projections as it loads them.
    "phi": _GQA,  # Its head has a bias.
    "phi3": _GQA,  # Its projections are fused.
    "olmo2": _GQA,
    "smollm3": _GQA | {"no_rope_layer_interval": 2},
    "cohere": _GQA | {"logit_scale": 0.5},
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3": {"text_config": _WINDOWS, "vision_config": _TOWER | {"image_size": 28, "patch_size": 14}},
    "gemma4_text": _SMALL_GEMMA,
    "gemma4": {
        "text_config": _SMALL_GEMMA,
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "use_clipped_linears": True, "position_embedding_size": 8},
    },
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},  # Sinks and transposed experts.
    "olmoe": _GQA | {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "deepseek_v3": _EXPERTS
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "lfm2": _GQA | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "bamba": _GQA
    | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "jamba": _GQA  # PEFT does not convert the names of its experts.
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "qwen3_next": _GQA
    | _EXPERTS
    | {
        "num_experts": 4,
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(
            ("linear_key_head_dim", "linear_value_head_dim", "shared_expert_intermediate_size"), 16
        ),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
    "qwen3_vl_moe": {  # Its experts are published transposed.
        "text_config": _GQA
        | _EXPERTS
        | {"num_experts": 4, "head_dim": 16, "hidden_size": 192}
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        "vision_config": _TOWER
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 192, "deepstack_visual_indexes": []},
    },
    "minimax": _GQA  # Its linear attention is a recurrence with no convolution.
    | {"num_local_experts": 2, "layer_types": ["linear_attention", "full_attention"], "block_size": 16},
    "longrope": _GQA
    | {"model_type": "phi3", "original_max_position_embeddings": 28, "rope_parameters": _LONG_ROPE},
    "dynamic": _GQA
    | {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 28,
    },
}


def make_family(folder, name, **changes):
    """Norms and biases are random too, so that a mix-up shows."""
    values = {"model_type": name} | FAMILIES[name]
    if "text_config" in values:
        values["text_config"] = _TOKENS | _SIZES | values["text_config"] | changes
    else:
        values = _TOKENS | _SIZES | values | changes
    config = transformers.AutoConfig.for_model(**values)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            if name.startswith("gemma4") and "q_norm" in path:  # It has no other scale on its scores.
                parameter.mul_(len(parameter) ** -0.5)
    shutil.copytree(TINY_MODEL, folder)
    model.save_pretrained(folder)
    if name == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        swapped = {
            key: each.mT.contiguous() for key, each in model.state_dict().items() if ".experts." in key
        }
        save_file(tensors | swapped, folder / "model.safetensors")
    return folder


def check_for(folder, task, family, overrides, **changes):
    model = make_family(folder / "model", family, **changes)
    rows = write_rows(folder / "rows.jsonl", make_rows(task, count=5))
    recipe = [f"task={task}", f"model.path={model}", f"data.train={rows}", f"cache_dir={folder}/cache"]
    settings = settings_for(
        "trainer.accelerator=cpu", "output_dir=unused", BACKEND, *recipe, *overrides.split()
    )
    return Check.prepare(settings, Hardware.resolve(settings), folder)
