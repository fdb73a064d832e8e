"""Qwen3.5, dense or with experts. Most layers have a Gated DeltaNet, and the rest gated attention."""

from dataclasses import replace
from typing import Any

from nemo_lite.families.base import Family, attention_of
from nemo_lite.families.layers import Attention, DeltaNet, Experts, Layer, Mlp


def _layer(config: Any, index: int) -> Layer:
    attention: Attention | DeltaNet
    if config.layer_types[index] == "linear_attention":
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        attention = DeltaNet(*heads, *sizes, config.linear_conv_kernel_dim)
    else:
        # The RoPE has three axes for images. Text has the same position on each, which is the usual RoPE.
        attention = attention_of(config, qk_norm=True, is_gated=True)
    return Layer(attention, _mlp(config), has_centred_norms=True)


def _mlp(config: Any) -> Mlp | Experts:
    if "moe" not in config.model_type:
        return Mlp(config.intermediate_size)
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Experts(*sizes, shared=Mlp(config.shared_expert_intermediate_size), shared_is_gated=True)


TEXT = Family(
    _layer,
    only_values={"hidden_act": "silu", "attention_bias": False},
    # The tensors for multi-token prediction are published with the model.
    model=lambda config: {"has_balance_loss": "moe" in config.model_type, "carried": ("mtp.",)},
    prefixes=("model.", "model.language_model."),
)
WITH_VISION = replace(TEXT, prefixes=TEXT.prefixes[::-1])
