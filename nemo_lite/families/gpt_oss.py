"""gpt-oss has sinks, a window in every other layer, biases throughout, and experts with a clamped GLU."""

from typing import Any

from nemo_lite.families import tensors
from nemo_lite.families.base import Family, attention_of, window_of, with_balance_loss
from nemo_lite.families.layers import Activation, Experts, Layer
from nemo_lite.families.table import OUTPUTS, TensorRow


def _layer(config: Any, index: int) -> Layer:
    scores, has_bias = window_of(config, index, has_sinks=True), config.attention_bias
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    # Older versions of transformers' config class lack these two fields.
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    activation = Activation(slope=float(slope), up_offset=1.0, limit=float(limit), is_interleaved=True)
    return Layer(
        attention_of(config, scores, qkv_bias=has_bias, out_bias=has_bias),
        Experts(*sizes, activation=activation, has_biases=True, is_transposed=True),
    )


def _tensors(layer: Layer, hidden: int) -> list[TensorRow]:
    experts = layer.mlp
    assert isinstance(experts, Experts)

    def bias(weight: TensorRow) -> TensorRow:
        outputs = weight.dimension(OUTPUTS)
        shape, parameter = (experts.count, weight.shape[outputs]), weight.parameter.replace("weight", "bias")
        split = -1 if weight.split == outputs else None
        return TensorRow(f"{weight.name}_bias", shape, parameter, split, "zeros", expert="all")

    weights = tensors.experts_stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", experts, hidden)
    return [
        *tensors.norms_and_attention(layer, hidden),
        tensors.router("mlp.router", experts, hidden),
        TensorRow("mlp.router.bias", (experts.count,), "mlp.router.bias", start="zeros"),
        *weights,
        *map(bias, weights),
    ]


GPT_OSS = Family(_layer, spellings=[_tensors], only_values={}, model=with_balance_loss)
