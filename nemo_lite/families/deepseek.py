"""DeepSeek-V3 has latent attention, and the same experts as GLM. Kimi K2 and Moonlight are of this family."""

import math
from dataclasses import replace
from typing import Any

from nemo_lite.families.base import USUAL_VALUES, Family, NoLayers, rope_of
from nemo_lite.families.glm import GLM4_MOE, mlp_of, prediction_layers
from nemo_lite.families.layers import LatentAttention, Layer, Scores


def _attention(config: Any) -> LatentAttention:
    heads, head_dim = config.num_attention_heads, config.qk_nope_head_dim + config.qk_rope_head_dim
    rope, scale = config.rope_parameters, head_dim**-0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        # YaRN's temperature applies to the whole head here, and not only to the part that turns.
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return LatentAttention(
        heads,
        heads,
        head_dim,
        rope_of(config, config.qk_rope_head_dim),
        Scores(scale),
        query_rank=config.q_lora_rank,
        latent_dim=config.kv_lora_rank,
        value_head_dim=config.v_head_dim,
        is_interleaved=bool(config.rope_interleave),
    )


def _layer(config: Any, index: int) -> Layer:
    if not config.n_shared_experts:  # transformers then stores tensors with no values.
        raise NoLayers("The config has n_shared_experts=0")
    if config.model_type == "glm4_moe_lite":
        is_dense = config.mlp_layer_types[index] != "sparse"
    else:
        is_dense = index < config.first_k_dense_replace
    return Layer(_attention(config), mlp_of(config, is_dense))


def _model(config: Any) -> dict[str, Any]:
    """transformers also passes over the published model's prediction layer, whatever the config says."""
    published = 47 if config.model_type == "glm4_moe_lite" else 61
    extra = [f"model.layers.{published}."] if published >= config.num_hidden_layers else []
    return {"carried": (*prediction_layers(config), *extra)}


DEEPSEEK_V3: Family = replace(
    GLM4_MOE,
    layer=_layer,
    only_values=USUAL_VALUES,
    model=_model,
    # A sparse indexer has the last of these. The others choose the routers of DeepSeek-V2.
    ignored_fields={
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "index_topk": None,
    },
)
