"""GLM-4 MoE has dense first layers, sigmoid routing, a shared expert, and RoPE on half of each head."""

from functools import partial
from typing import Any

from nemo_lite.families.base import Family, attention_of
from nemo_lite.families.layers import Experts, Layer, Mlp, Routing
from nemo_lite.families.tensors import usual_tensors


def _layer(config: Any, index: int) -> Layer:
    attention = attention_of(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
    return Layer(attention, mlp_of(config, is_dense=index < config.first_k_dense_replace))


def mlp_of(config: Any, is_dense: bool) -> Mlp | Experts:
    if is_dense:
        return Mlp(config.intermediate_size)
    routing = Routing(
        scores="sigmoid",
        renormalizes=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        has_selection_bias=True,
        groups=config.n_group,
        chosen_groups=config.topk_group,
    )
    width = config.moe_intermediate_size
    shared = Mlp(width * config.n_shared_experts) if config.n_shared_experts else None
    return Experts(config.n_routed_experts, config.num_experts_per_tok, width, routing, shared)


def prediction_layers(config: Any) -> tuple[str, ...]:
    """The layers for multi-token prediction follow the last ordinary one."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 1)
    return tuple(f"model.layers.{index}." for index in range(first, first + count))


GLM4_MOE = Family(
    _layer,
    spellings=[partial(usual_tensors, stacked=each, shared="mlp.shared_experts") for each in (False, True)],
    only_values={"hidden_act": "silu"},
    model=lambda config: {"carried": prediction_layers(config)},
)
