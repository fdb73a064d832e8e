"""Qwen2 and Qwen2.5 have biases on q, k and v, and Qwen3 has norms on q and k. Both may have experts."""

from typing import Any

from nemo_lite.families.base import Family, attention_of, window_of, with_balance_loss
from nemo_lite.families.layers import Experts, Layer, Mlp, Routing


def _mlp(config: Any, index: int) -> Mlp | Experts:
    is_moe = config.model_type.endswith("_moe") and config.num_experts > 0
    if not is_moe or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return Mlp(config.intermediate_size)
    shared = Mlp(config.shared_expert_intermediate_size) if config.model_type == "qwen2_moe" else None
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Experts(*sizes, Routing(renormalizes=config.norm_topk_prob), shared, shared_is_gated=bool(shared))


def _qwen2_layer(config: Any, index: int) -> Layer:
    has_bias = config.model_type == "qwen2" or config.qkv_bias
    return Layer(attention_of(config, window_of(config, index), qkv_bias=has_bias), _mlp(config, index))


def _qwen3_layer(config: Any, index: int) -> Layer:
    return Layer(attention_of(config, window_of(config, index), qk_norm=True), _mlp(config, index))


QWEN2, QWEN2_MOE = Family(_qwen2_layer), Family(_qwen2_layer, model=with_balance_loss)
QWEN3, QWEN3_MOE = Family(_qwen3_layer), Family(_qwen3_layer, model=with_balance_loss)
