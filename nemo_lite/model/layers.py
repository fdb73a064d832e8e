"""One decoder layer, built from its description.

Hidden states are [tokens, 1, hidden size], as in Megatron.
"""

from typing import Any

from torch import Tensor, nn

from nemo_lite.batching.packing import last_layer_rows
from nemo_lite.families.layers import Layer, Mlp
from nemo_lite.model.attention import SelfAttention
from nemo_lite.model.parts import BatchContext, Parts


class GatedMlp(nn.Module):
    def __init__(self, mlp: Mlp, parts: Parts) -> None:
        super().__init__()
        self.gate_up, self.down = parts.first_linear(2 * mlp.width), parts.last_linear(mlp.width)
        self.swiglu = parts.backend.swiglu

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(self.swiglu(self.gate_up(hidden)[0]))[0]


class DecoderLayer(nn.Module):
    def __init__(self, layer: Layer, parts: Parts, is_last: bool, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.parts, self.is_last = parts, is_last
        self.config, self.layer_number = parts.config, layer_number  # Megatron reads these two.
        self.attention_norm, self.attention = parts.residual_norm(), SelfAttention(layer.attention, parts)
        self.mlp_norm, self.mlp = parts.residual_norm(), GatedMlp(layer.mlp, parts)

    def forward(self, hidden: Tensor, packed_seq_params: BatchContext, **_: Any) -> tuple[Tensor, None]:
        context = packed_seq_params
        normed, residual = self.attention_norm(hidden)
        hidden = residual + self.attention(normed, context)
        if self.is_last and (read := context.read) is not None:
            # No token looks at another after this point, so only those that are read go on.
            hidden = hidden.index_select(
                0, nn.functional.pad(read, (0, last_layer_rows(len(read)) - len(read)))
            )
        normed, residual = self.mlp_norm(hidden)
        return residual + self.parts.maybe_recomputed(self.mlp, normed), None
