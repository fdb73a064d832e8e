"""Tiny Hugging Face models with the bundled byte-level tokenizer, and short runs on them."""

import json
import shutil
from unittest import mock

import torch
import transformers

import nemo_lite
from nemo_lite.commands import supervisor
from nemo_lite.hf.source import TINY_MODEL
from tests.settings import config_for

transformers.utils.logging.disable_progress_bar()


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
# Each has the traits that set its family apart.
FAMILIES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "qwen2_moe": _EXPERTS
    | {
        "num_experts": 4,
        "shared_expert_intermediate_size": 40,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24},
    "granite": _GRANITE,
    "granitemoe": _GRANITE
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
        "tie_word_embeddings": True,
    },
    "glm4_moe": _EXPERTS
    | {
        "n_routed_experts": 12,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_hidden_layers": 3,
    },
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "head_dim": 16}
_GEMMA = _WINDOWS | {"rope_theta": None, "tie_word_embeddings": True}
_GEMMA4 = _GEMMA | {
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 2.0,
}
FAMILIES |= {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 40},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 24},
    "gemma4_text": _GEMMA4,
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24},
}
_LATENT = _EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
}
_YARN = {
    "type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}
FAMILIES |= {
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 48, "v_head_dim": 12, "rope_scaling": _YARN, "max_position_embeddings": 256}
    | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1},
    # As in Moonlight, its queries have no latent.
    "glm4_moe_lite": _LATENT
    | {"q_lora_rank": None, "v_head_dim": 32, "n_routed_experts": 4, "rope_interleave": False},
}
FAMILIES = {name: config | {"model_type": name} for name, config in FAMILIES.items()}
FAMILIES["gemma4_moe"] = FAMILIES["gemma4_text"] | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}

_VISION = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_GEMMA_VISION = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
# The published forms, in which the text model has a vision encoder beside it.
WITH_TOWERS = {
    name: FAMILIES[f"{name}_text"] | {"wrapper": {"model_type": name, "vision_config": vision}}
    for name, vision in {
        "qwen3_5": _QWEN_VISION,
        "qwen3_5_moe": _QWEN_VISION,
        "gemma3": _GEMMA_VISION | {"image_size": 32, "patch_size": 2},
        "gemma4": _GEMMA_VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    }.items()
}


def make_model(folder, head=None, seed=0, wrapper=None, qk_gain=None, **config):
    """`head` gives a `score` head of that size. Norms and biases are random too, so a mix-up shows."""
    values = json.loads((TINY_MODEL / "config.json").read_text())
    values |= {"initializer_range": 0.08} | config
    for key in ("architectures", "torch_dtype", "dtype"):
        values.pop(key, None)
    if values.get("rope_theta", 0) is None:  # The family has a RoPE for each type of layer.
        values = {key: value for key, value in values.items() if not key.startswith("rope_")}
    if values["model_type"] == "gpt_oss":
        values = {
            key: value for key, value in values.items() if key not in ("attention_bias", "rope_scaling")
        }
    if wrapper is not None:
        values = wrapper | {"text_config": values, "tie_word_embeddings": values["tie_word_embeddings"]}
    hf_config = transformers.AutoConfig.for_model(**values)
    torch.manual_seed(seed)
    has_class = type(hf_config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if head is None or not has_class:
        kind = transformers.AutoModelForImageTextToText if wrapper else transformers.AutoModelForCausalLM
        model = kind.from_config(hf_config)
    else:
        hf_config.num_labels = head
        model = transformers.AutoModelForSequenceClassification.from_config(hf_config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            if name.endswith("_proj_bias"):  # Some of gpt-oss's gates and ups must reach their limit of 7.
                parameter.normal_(0, 4 if "gate_up" in name else 0.2)
            if "gemma4" in hf_config.model_type and name.endswith(("q_norm.weight", "k_norm.weight")):
                # Its scores have no scale, so by default these gains stand in for the usual one.
                parameter.mul_(qk_gain or min(0.4, len(parameter) ** -0.25))
            if name.endswith("A_log"):  # The state must last, or a leak between rows would not show.
                parameter.sub_(4)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.1)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1)
    shutil.copytree(TINY_MODEL, folder)
    model.save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(output_dir, *overrides, callbacks=()):
    """On the CPU unless an override says otherwise."""
    defaults = ["trainer.accelerator=cpu", "logger=none", f"output_dir={output_dir}"]
    # The plot is a quarter of a tiny run's time, and tests/cli checks it.
    with mock.patch.object(supervisor, "save_plot", lambda path, _: path.write_bytes(b"")):
        return nemo_lite.train(config_for(*defaults, *overrides), callbacks=callbacks)


def metric_lines(output_dir, having="loss"):
    lines = [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if having in line]
