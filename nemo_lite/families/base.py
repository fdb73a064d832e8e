"""What a family's file supplies, and the readers of config fields that most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_lite.families.layers import Attention, Layer, Rope, Scores
from nemo_lite.families.table import TensorRow, llama_tensors

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# The config fields that would change the maths, each with the one value that our layers compute.
USUAL_VALUES = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1}


@dataclass(frozen=True)
class Family:
    layer: Callable[[Any, int], Layer]  # It takes transformers' config and the layer's index.
    tensors: Callable[[Layer, int], list[TensorRow]] = llama_tensors  # It takes a layer and the hidden size.
    only_values: Mapping[str, Any] = field(default_factory=lambda: USUAL_VALUES)


def attention_of(config: Any, scores: Scores | None = None, **traits: Any) -> Attention:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    return Attention(heads, kv_heads, head_dim, _rope(config, head_dim), scores or Scores(), **traits)


def window_of(config: Any, index: int) -> Scores:
    """Without `layer_types`, a window holds in every layer."""
    types = getattr(config, "layer_types", None)
    return Scores(window=config.sliding_window if not types or types[index] == "sliding_attention" else None)


def _rope(config: Any, head_dim: int) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return Rope(tuple(frequencies.tolist()), float(scale))
