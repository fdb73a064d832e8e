"""A config of any family, cut down to a few narrow layers. The size of a head stays, and so does RoPE."""

import re
from typing import Any

_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_HIDDEN = ("hidden_size", "n_embd", "d_model", "embed_dim", "hidden_dim", "dim", "emb_dim")
_HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "decoder_attention_heads",
    "attention_heads",
    "num_heads",
)
_STATE_HEADS = {"mamba_n_heads": "mamba_d_head", "mamba_num_heads": "mamba_head_dim", "n_mamba_heads": ""}
# The most that a field whose name matches may hold.
_LIMITS = {
    r"(.*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d_ff|dff|block_ff_dim)": 128,
    r"(num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num)": 4,
    r"(num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts|n_group|num_expert_group)": 2,
    r"(topk_group|first_k_dense_replace|num_dense_layers|attn_layer_offset|(mamba_)?n_groups)": 1,
    r"(attn_layer_period|decoder_sparse_step|linear_num_(key_|value_)?heads|index_n_heads)": 2,
    r"((mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size)": 16,
    r"(q|kv|o)_lora_rank": 64,
}


def small_config(config: dict[str, Any]) -> dict[str, Any]:
    """`config` has all its fields, as `to_dict` gives them. Families name them freely, so this can miss."""
    small = {key: small_config(value) if isinstance(value, dict) else value for key, value in config.items()}
    for key, value in small.items():
        most = next((most for names, most in _LIMITS.items() if re.fullmatch(names, str(key))), None)
        if most and isinstance(value, int):
            small[key] = min(value, most)
        elif most and isinstance(value, list):
            small[key] = [min(each, most) for each in value]
    return small | _few_layers(small) | _few_heads(small)


def _first(config: dict[str, Any], keys: tuple[str, ...]) -> int:
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)


def _few_layers(config: dict[str, Any]) -> dict[str, Any]:
    """One layer of each kind, and the last."""
    kinds = config.get("layer_types") or config.get("layers_block_type") or ()
    if (depth := _first(config, _DEPTH) or len(kinds)) <= 2:
        return {}
    lists = {key: value for key, value in config.items() if isinstance(value, list) and len(value) == depth}
    traits = [str([each[layer] for each in lists.values()]) for layer in range(depth)]
    kept = sorted({*sorted(map(traits.index, set(traits)))[:4], depth - 1})
    changes: dict[str, Any] = {}
    if config.get("num_kv_shared_layers"):  # Each kind of layer then has one that reads its keys.
        changes["num_kv_shared_layers"], kept = len(kept), kept * 2
    changes |= {key: len(kept) for key in _DEPTH if config.get(key)}
    changes |= {key: [len(kept) - 1] for key in ("attn_layer_indices", "full_attn_idxs") if config.get(key)}
    if by_layer := config.get("per_layer_config"):
        by_number = {int(layer): fields for layer, fields in by_layer.items()}
        changes["per_layer_config"] = {
            str(new): by_number[old] for new, old in enumerate(kept) if old in by_number
        }
    return changes | {key: [each[layer] for layer in kept] for key, each in lists.items()}


def _few_heads(config: dict[str, Any]) -> dict[str, Any]:
    hidden, heads = _first(config, _HIDDEN), _first(config, _HEADS)
    shares_keys = {key: value < heads for key, value in config.items() if _counts_key_heads(key, value)}
    changes = {key: 1 if shares else 2 for key, shares in shares_keys.items()}
    if not hidden or 0 < heads <= 2:
        return {} if heads else changes
    narrow = 2 * hidden // heads if heads and hidden % heads == 0 else 128
    changes |= {
        key: narrow for key in (*_HIDDEN, "lru_width", "word_embed_proj_dim") if config.get(key) == hidden
    }
    changes |= {key: 2 for key in _HEADS if config.get(key)}
    if config.get("expand") and config.get("head_dim"):  # A pure state-space model has only such heads.
        return changes | {"head_dim": narrow * config["expand"] // 2}
    inner = narrow * config.get("mamba_expand", config.get("expand", 2))
    for count, size in _STATE_HEADS.items():
        if config.get(count):
            changes |= {count: 2} | ({size: inner // 2} if size else {})
    return changes | ({"mamba_d_ssm": inner} if config.get("mamba_d_ssm") else {})


def _counts_key_heads(key: Any, value: Any) -> bool:
    return isinstance(value, int) and str(key).endswith(("key_value_heads", "kv_heads", "kv_n_heads"))
