"""Llama 2 and 3.x and SmolLM2, and Mistral, which adds a sliding window."""

from nemo_lite.families.base import Family, attention_of, window_of
from nemo_lite.families.layers import Layer, Mlp

LLAMA = Family(lambda config, _: Layer(attention_of(config), Mlp(config.intermediate_size)))
MISTRAL = Family(
    lambda config, index: Layer(attention_of(config, window_of(config, index)), Mlp(config.intermediate_size))
)
