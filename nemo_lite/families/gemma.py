"""Gemma 3 and 4 have four norms in a layer, GeGLU, and sliding windows with their own RoPE.

Gemma 4 may have experts beside each MLP. Its small models share keys between layers and have an embedding
for each layer, so they run on transformers' layers.
"""

from dataclasses import replace
from typing import Any

from nemo_lite.families import tensors
from nemo_lite.families.base import Family, attention_of, window_of
from nemo_lite.families.layers import GEGLU, Experts, Layer, Mlp
from nemo_lite.families.table import TensorRow


def _gemma3_layer(config: Any, index: int) -> Layer:
    scores = window_of(config, index, scale=config.query_pre_attn_scalar**-0.5)
    attention = attention_of(config, scores, config.layer_types[index], qk_norm=True)
    mlp = Mlp(config.intermediate_size, GEGLU)
    return Layer(attention, mlp, has_closing_norms=True, has_centred_norms=True)


def _gemma4_layer(config: Any, index: int) -> Layer:
    layer_type = config.layer_types[index]
    attention = attention_of(
        config.per_layer_config[index],  # The layers without a window have fewer and larger heads.
        window_of(config, index, scale=1.0),
        layer_type,
        qk_norm=True,
        value_norm=True,
        keys_are_values=config.attention_k_eq_v and layer_type != "sliding_attention",
    )
    dense = Mlp(config.intermediate_size, GEGLU)
    mlp: Mlp | Experts = dense
    if getattr(config, "enable_moe_block", False):
        sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        mlp = Experts(*sizes, shared=dense, activation=GEGLU, has_own_norms=True)
    return Layer(attention, mlp, has_closing_norms=True, has_output_scale=True)


def _gemma4_tensors(layer: Layer, hidden: int) -> list[TensorRow]:
    scale, mlp = TensorRow("layer_scalar", (1,), "output_scale", start="ones", is_fixed=True), layer.mlp
    if isinstance(mlp, Mlp):
        return [*tensors.usual_tensors(layer, hidden), scale]
    assert mlp.shared is not None
    norms = {
        "post_feedforward_layernorm_1": "after_shared",
        "pre_feedforward_layernorm_2": "before_experts",
        "post_feedforward_layernorm_2": "after_experts",
    }
    return [
        *tensors.norms_and_attention(layer, hidden),
        *tensors.mlp_tensors(mlp.shared, hidden, module="mlp.shared"),
        *tensors.experts_stacked("experts.gate_up_proj", "experts.down_proj", mlp, hidden),
        *(tensors.norm(name, hidden, f"mlp.{module}.weight", layer) for name, module in norms.items()),
        tensors.router("router.proj", mlp, hidden),
        TensorRow("router.scale", (hidden,), "mlp.router.input_gain", start="ones"),
        TensorRow("router.per_expert_scale", (mlp.count,), "mlp.router.expert_scales", start="ones"),
        scale,
    ]


def _model(config: Any) -> dict[str, Any]:
    return {"embedding_scale": config.hidden_size**0.5, "logit_cap": config.final_logit_softcapping}


_ONLY_VALUES = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}
GEMMA3 = Family(
    _gemma3_layer,
    only_values=_ONLY_VALUES | {"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    model=_model,
)
GEMMA3_WITH_VISION = replace(
    GEMMA3,
    # transformers' class with the vision encoder ignores a cap on the logits, unlike its text-only class.
    only_values={**GEMMA3.only_values, "final_logit_softcapping": None},
    prefixes=("language_model.model.", "model.language_model."),
)
GEMMA4 = Family(
    _gemma4_layer,
    spellings=[_gemma4_tensors],
    only_values=_ONLY_VALUES | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    model=_model,
)
GEMMA4_MULTIMODAL = replace(GEMMA4, prefixes=("model.language_model.",))
