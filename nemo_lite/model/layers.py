"""One decoder layer, built from its description.

Hidden states are [tokens, 1, hidden size], as in Megatron.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_lite.batching.packing import last_layer_rows
from nemo_lite.families.layers import Attention, LatentAttention, Layer, Mlp
from nemo_lite.model.attention import SelfAttention
from nemo_lite.model.delta_net import GatedDeltaNet
from nemo_lite.model.factory import BatchContext, LayerFactory, no_norm
from nemo_lite.model.latent_attention import LatentSelfAttention
from nemo_lite.model.mlp import GatedMlp
from nemo_lite.model.moe.mixture import ExpertsWithOwnNorms, MixtureOfExperts


class Sum(NamedTuple):
    """In generation each kernel's launch counts, so the norm that opens the next branch does the addition."""

    residual: Tensor
    branch: Tensor


def _opened(norm: Any, hidden: Tensor | Sum) -> tuple[Tensor, Tensor]:
    return norm.after_sum(*hidden) if isinstance(hidden, Sum) else norm(hidden)


class DecoderLayer(nn.Module):
    def __init__(
        self, layer: Layer, index: int, factory: LayerFactory, is_last: bool, layer_number: int, **_: Any
    ) -> None:
        super().__init__()
        self.description, self.factory, self.is_last = layer, factory, is_last
        self.config, self.layer_number = factory.config, layer_number  # Megatron reads these two.
        self.attention_norm = factory.residual_norm()
        self.attention: nn.Module
        if isinstance(layer.attention, LatentAttention):
            self.attention = LatentSelfAttention(layer.attention, factory)
        elif isinstance(layer.attention, Attention):
            self.attention = SelfAttention(layer.attention, factory)
        else:
            self.attention = GatedDeltaNet(layer.attention, factory)
        self.attention_closing_norm = self._closing_norm()
        unfused = replace(factory, fuses_norms=False)  # A router must read the normed input.
        only_adds = not (layer.has_closing_norms or layer.has_output_scale)
        self.mlp: nn.Module
        if isinstance(layer.mlp, Mlp):
            self.mlp_norm, self.mlp = factory.residual_norm(), GatedMlp(layer.mlp, factory)
        elif layer.mlp.has_own_norms:
            self.mlp_norm, self.mlp = no_norm, ExpertsWithOwnNorms(layer.mlp, index, unfused)
        else:
            self.mlp_norm = unfused.residual_norm()
            self.mlp = MixtureOfExperts(layer.mlp, index, unfused, only_adds)
        self.mlp_closing_norm = self._closing_norm()
        self.output_scale = factory.parameter(1, dtype=torch.float32) if layer.has_output_scale else None
        is_plain = layer.residual_scale == 1 and only_adds
        self.takes_sums = is_plain and all(
            hasattr(each, "after_sum") for each in (self.attention_norm, self.mlp_norm)
        )

    def forward(self, hidden: Any, packed_seq_params: BatchContext, **_: Any) -> tuple[Any, None]:
        context = packed_seq_params
        if isinstance(hidden, Sum) and not self.takes_sums:
            hidden = torch.add(*hidden)
        normed, residual = _opened(self.attention_norm, hidden)
        hidden = self._join(residual, self.attention(normed, context), self.attention_closing_norm, context)
        if self.is_last and (read := context.read) is not None:
            # No token looks at another after this point, so only those that are read go on.
            padded = nn.functional.pad(read, (0, last_layer_rows(len(read)) - len(read)))
            hidden = hidden.index_select(0, padded)
        normed, residual = _opened(self.mlp_norm, hidden)
        branch = self.factory.maybe_recomputed(partial(self.mlp, context=context), normed)
        hidden = self._join(residual, branch, self.mlp_closing_norm, context)
        # A factor with no dimension leaves the result in the hidden state's type.
        return hidden if self.output_scale is None else hidden * self.output_scale[0], None

    def _closing_norm(self) -> Any:
        return (
            self.factory.norm(self.factory.backend.closing_norm)
            if self.description.has_closing_norms
            else None
        )

    def _join(
        self, residual: Tensor, branch: Tensor, closing_norm: Any, context: BatchContext
    ) -> Tensor | Sum:
        if self.takes_sums and context.cache is not None:
            return Sum(residual, branch)
        if closing_norm is None:
            return residual.add(branch, alpha=self.description.residual_scale)
        return closing_norm(branch, residual)
