"""What a family's file supplies, and the readers of config fields that most families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nemo_lite.families.layers import Attention, Layer, Rope, Scores
from nemo_lite.families.table import TensorRow
from nemo_lite.families.tensors import usual_tensors

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
# The config fields that would change the maths, each with the one value that our layers compute.
USUAL_VALUES = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1}

# A spelling is one way in which files name and shape a layer's tensors. It takes the layer and the hidden
# size, and lists those tensors.
Spelling = Callable[[Layer, int], list[TensorRow]]
# transformers writes most families' experts one by one, and also reads them stacked.
USUAL_SPELLINGS = (usual_tensors, partial(usual_tensors, stacked=True))


class NoLayers(Exception):
    """Our own layers cannot run the model. The message names the part of its config that they lack."""


@dataclass(frozen=True)
class Family:
    layer: Callable[[Any, int], Layer]  # It takes transformers' config and the layer's index.
    # The spelling of the published files comes first, and that of transformers' modules last.
    spellings: Sequence[Spelling] = USUAL_SPELLINGS
    only_values: Mapping[str, Any] = field(default_factory=lambda: USUAL_VALUES)
    # The same for fields that transformers' layers do not read either, so another value is refused.
    ignored_fields: Mapping[str, Any] = field(default_factory=dict)
    # It takes the config, and gives those fields of `Architecture` that differ from their defaults.
    model: Callable[[Any], dict[str, Any]] = lambda _: {}
    # What the names of the text model's tensors start with, the published form first. In a model with a
    # vision or an audio encoder, `layer` and `model` are given the config's text part.
    prefixes: Sequence[str] = ("model.",)


def attention_of(
    config: Any, scores: Scores | None = None, layer_type: str | None = None, **traits: Any
) -> Attention:
    """`layer_type` is for a config that has a RoPE for each type of layer."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    rope = rope_of(config, head_dim, layer_type)
    return Attention(heads, kv_heads, head_dim, rope, scores or Scores(), **traits)


def window_of(config: Any, index: int, **traits: Any) -> Scores:
    """The layer's sliding window. If the config has no `layer_types`, every layer has that window."""
    types = getattr(config, "layer_types", None)
    slides = not types or types[index] == "sliding_attention"
    return Scores(window=config.sliding_window if slides else None, **traits)


def rope_of(config: Any, head_dim: int, layer_type: str | None = None) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        rotary_dim = int(head_dim * (rope.get("partial_rotary_factor") or 1))
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(scale))


def with_balance_loss(_config: Any) -> dict[str, Any]:
    return {"has_balance_loss": True}
