"""Qwen2 and Qwen2.5 have biases on q, k and v. Qwen3 has norms on q and k instead."""

from typing import Any

from nemo_lite.families.base import Family, attention_of, window_of
from nemo_lite.families.layers import Layer, Mlp


def _qwen2_layer(config: Any, index: int) -> Layer:
    return Layer(attention_of(config, window_of(config, index), qkv_bias=True), Mlp(config.intermediate_size))


def _qwen3_layer(config: Any, index: int) -> Layer:
    return Layer(attention_of(config, window_of(config, index), qk_norm=True), Mlp(config.intermediate_size))


QWEN2, QWEN3 = Family(_qwen2_layer), Family(_qwen3_layer)
