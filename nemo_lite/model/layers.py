"""One decoder layer, built from its description.

Hidden states are [tokens, 1, hidden size], as in Megatron.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from nemo_lite.batching.packing import last_layer_rows
from nemo_lite.families.layers import Layer, Mlp
from nemo_lite.model.attention import SelfAttention
from nemo_lite.model.mlp import GatedMlp
from nemo_lite.model.moe.mixture import MixtureOfExperts
from nemo_lite.model.parts import BatchContext, Parts


class DecoderLayer(nn.Module):
    def __init__(
        self, layer: Layer, index: int, parts: Parts, is_last: bool, layer_number: int, **_: Any
    ) -> None:
        super().__init__()
        self.parts, self.is_last, self.residual_scale = parts, is_last, layer.residual_scale
        self.config, self.layer_number = parts.config, layer_number  # Megatron reads these two.
        self.attention_norm, self.attention = parts.residual_norm(), SelfAttention(layer.attention, parts)
        self.mlp: nn.Module
        if isinstance(layer.mlp, Mlp):
            self.mlp_norm, self.mlp = parts.residual_norm(), GatedMlp(layer.mlp, parts)
        else:
            unfused = replace(parts, fuses_norms=False)  # The router must read the normed input.
            self.mlp_norm, self.mlp = unfused.residual_norm(), MixtureOfExperts(layer.mlp, index, unfused)

    def forward(self, hidden: Tensor, packed_seq_params: BatchContext, **_: Any) -> tuple[Tensor, None]:
        context = packed_seq_params
        normed, residual = self.attention_norm(hidden)
        hidden = residual.add(self.attention(normed, context), alpha=self.residual_scale)
        if self.is_last and (read := context.read) is not None:
            # No token looks at another after this point, so only those that are read go on.
            hidden = hidden.index_select(
                0, nn.functional.pad(read, (0, last_layer_rows(len(read)) - len(read)))
            )
        normed, residual = self.mlp_norm(hidden)
        branch = self.parts.maybe_recomputed(partial(self.mlp, context=context), normed)
        return residual.add(branch, alpha=self.residual_scale), None
