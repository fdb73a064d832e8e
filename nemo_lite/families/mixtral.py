"""Mixtral: Mistral with experts in every layer."""

from functools import partial
from typing import Any

from nemo_lite.families import tensors
from nemo_lite.families.base import USUAL_VALUES, Family, attention_of, window_of, with_balance_loss
from nemo_lite.families.layers import Experts, Layer
from nemo_lite.families.table import TensorRow


def _layer(config: Any, index: int) -> Layer:
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return Layer(attention_of(config, window_of(config, index)), experts)


def _tensors(layer: Layer, hidden: int) -> list[TensorRow]:
    assert isinstance(layer.mlp, Experts)
    return [
        *tensors.norms_and_attention(layer, hidden),
        tensors.router("block_sparse_moe.gate", layer.mlp, hidden),
        *tensors.experts_one_by_one("block_sparse_moe.experts", layer.mlp, hidden, ("w1", "w3", "w2")),
    ]


MIXTRAL = Family(
    _layer,
    spellings=(_tensors, partial(tensors.usual_tensors, stacked=True)),
    only_values=USUAL_VALUES | {"router_jitter_noise": 0},
    model=with_balance_loss,
)
