"""Granite, dense or with experts. It multiplies the embedding, scores, branches and logits by constants."""

from functools import partial
from typing import Any

from nemo_lite.families import tensors
from nemo_lite.families.base import Family, attention_of
from nemo_lite.families.layers import Experts, Layer, Mlp, Scores
from nemo_lite.families.table import TensorRow


def _layer(config: Any, _index: int) -> Layer:
    mlp: Mlp | Experts = Mlp(config.intermediate_size)
    if config.model_type == "granitemoe":
        mlp = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return Layer(
        attention_of(config, Scores(scale=config.attention_multiplier)), mlp, config.residual_multiplier
    )


def _model(config: Any) -> dict[str, Any]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "logit_scale": 1 / config.logits_scaling,
        "has_balance_loss": config.model_type == "granitemoe",
    }


def _tensors(router: str, gate_up: str, down: str, layer: Layer, hidden: int) -> list[TensorRow]:
    assert isinstance(layer.mlp, Experts)
    return [
        *tensors.norms_and_attention(layer, hidden),
        tensors.router(f"block_sparse_moe.{router}", layer.mlp, hidden),
        *tensors.experts_stacked(
            f"block_sparse_moe.{gate_up}", f"block_sparse_moe.{down}", layer.mlp, hidden
        ),
    ]


_SPELLINGS = (
    partial(_tensors, "router.layer", "input_linear.weight", "output_linear.weight"),
    partial(_tensors, "router", "experts.gate_up_proj", "experts.down_proj"),
)
GRANITE, GRANITE_MOE = Family(_layer, model=_model), Family(_layer, _SPELLINGS, model=_model)
