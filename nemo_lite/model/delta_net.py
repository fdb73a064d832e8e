"""Gated DeltaNet in the place of attention.

Its convolution and its recurrence need each sequence whole. So a shared prompt is repeated for each answer
between the two linear layers, and CP ranks trade their tokens for a share of the heads there.
"""

from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn

from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.families.layers import DeltaNet
from nemo_lite.model.factory import BatchContext, LayerFactory


class GatedDeltaNet(nn.Module):
    def __init__(self, net: DeltaNet, factory: LayerFactory) -> None:
        super().__init__()
        self.description, self.factory, self.cp, tp = (
            net,
            factory,
            factory.groups.cp,
            factory.groups.tp.size(),
        )
        self.qkv_widths, self.heads = [width // tp for width in net.qkv_widths], net.value_heads // tp
        self.qkv = factory.first_linear(sum(net.projections.values()))
        self.out = factory.last_linear(net.qkv_widths[2])
        self.filters = factory.parameter(sum(self.qkv_widths), 1, net.conv_width)
        self.log_rates, self.step_offsets = factory.parameter(self.heads), factory.parameter(self.heads)
        # Each TP rank sees only its own heads.
        self.gain = factory.parameter(net.value_dim, sum_gradients_across_tp_domain=True)
        self.label, self.rule = factory.backend.delta_rule(net)

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        projected = self.qkv(hidden)[0].squeeze(1)
        mixed = self.factory.maybe_recomputed(partial(self._mix, context.sequences), projected)
        return self.out(mixed.unsqueeze(1))[0]

    def _mix(self, sequences: WholeSequences, projected: Tensor) -> Tensor:
        net, backend = self.description, self.factory.backend
        *qkv, gates, writes, steps = projected.split(
            [*self.qkv_widths, self.qkv_widths[2], *[self.heads] * 2], 1
        )
        *qkv, writes, steps = self._to_whole_sequences([*qkv, writes, steps], sequences)
        filters = map(self._my_heads, self.filters.squeeze(1).split(self.qkv_widths))
        sizes, has_unit_length = (net.key_dim, net.key_dim, net.value_dim), (True, True, False)
        query, key, value = (
            backend.convolve(inputs.unflatten(1, (-1, size)), weights, sequences.positions, normalizes)
            for inputs, weights, size, normalizes in zip(qkv, filters, sizes, has_unit_length, strict=True)
        )
        rates, offsets = self._my_heads(self.log_rates).float().exp(), self._my_heads(self.step_offsets)
        log_decays = -rates * F.softplus(steps.float() + offsets)
        mixed = self._to_own_tokens(
            self.rule(query, key, value, log_decays, writes.sigmoid(), sequences), sequences
        )
        eps = self.factory.config.layernorm_epsilon
        return backend.gated_norm(mixed, gates.view_as(mixed), self.gain, eps).flatten(1)

    def _my_heads(self, parameter: Tensor) -> Tensor:
        """The other heads get no gradient here, and DDP adds up the CP ranks' gradients."""
        return parameter if self.cp.size() == 1 else parameter.chunk(self.cp.size())[self.cp.rank()]

    def _to_whole_sequences(self, inputs: list[Tensor], sequences: WholeSequences) -> list[Tensor]:
        if sequences.sources is None:
            return inputs
        ranks = self.cp.size()
        joined = torch.cat([each.unflatten(1, (ranks, -1)).transpose(0, 1) for each in inputs], 2)
        # The exchange's backward pass is its reverse.
        joined = all_to_all(self.cp, joined.flatten(0, 1)).index_select(0, sequences.sources)
        return list(joined.split([each.shape[1] // ranks for each in inputs], 1))

    def _to_own_tokens(self, mixed: Tensor, sequences: WholeSequences) -> Tensor:
        if sequences.places is None:
            return mixed
        mixed = all_to_all(self.cp, mixed.index_select(0, sequences.places))
        return mixed.unflatten(0, (self.cp.size(), -1)).transpose(0, 1).flatten(1, 2)
