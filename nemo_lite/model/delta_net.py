"""Gated DeltaNet in the place of attention.

Its convolution and its recurrence need each sequence whole. So a shared prompt is repeated for each answer
between the two linear layers, and CP ranks trade their tokens for a share of the heads there.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn

from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.families.layers import DeltaNet
from nemo_lite.model.cache import CachedPass
from nemo_lite.model.factory import BatchContext, LayerFactory

_Share = Callable[[Tensor], Tensor]  # It picks the part of a parameter that belongs to this rank's heads.


def _all_heads(parameter: Tensor) -> Tensor:
    return parameter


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
        mixed = self.factory.maybe_recomputed(partial(self._mix, context), projected)
        return self.out(mixed.unsqueeze(1))[0]

    def _mix(self, context: BatchContext, projected: Tensor) -> Tensor:
        widths = [*self.qkv_widths, self.qkv_widths[2], self.heads, self.heads]
        *qkv, gates, writes, steps = projected.split(widths, 1)
        if context.cache is None:
            mixed = self._from_the_start(qkv, writes, steps, context.sequences)
        else:
            mixed = self._from_the_cache(projected[:, : sum(self.qkv_widths)], writes, steps, context.cache)
        eps = self.factory.config.layernorm_epsilon
        return self.factory.backend.gated_norm(mixed, gates.view_as(mixed), self.gain, eps).flatten(1)

    def _from_the_start(
        self, qkv: list[Tensor], writes: Tensor, steps: Tensor, sequences: WholeSequences
    ) -> Tensor:
        *heads, writes, steps = self._to_whole_sequences([*qkv, writes, steps], sequences)
        heads = self._convolve(heads, sequences.positions, self._my_heads)
        mixed = self.rule(*heads, self._log_decays(steps, self._my_heads), writes.sigmoid(), sequences)
        return self._to_own_tokens(mixed, sequences)

    def _from_the_cache(self, qkv: Tensor, writes: Tensor, steps: Tensor, cache: CachedPass) -> Tensor:
        """In generation each CP rank has sequences of its own, and so runs all heads."""
        (tails, states), pieces = cache.memory[self], cache.recurrence
        assert pieces is not None
        line = torch.cat([tails[pieces.seats].flatten(0, 1), qkv])[pieces.sources]
        tails[pieces.seats] = line[pieces.tails]
        heads = self._convolve(line.split(self.qkv_widths, 1), torch.arange(len(line), device=line.device))
        query, key, value = (each[pieces.places] for each in heads)
        inputs = query, key, value, self._log_decays(steps), writes.sigmoid()
        if pieces.sequences is None:
            return self.factory.backend.delta_step(*inputs, states, pieces.seats)
        mixed = self.rule(*inputs, pieces.sequences, ours := states[pieces.seats])
        states[pieces.seats] = ours
        return mixed

    def _convolve(self, qkv: Sequence[Tensor], positions: Tensor, share: _Share = _all_heads) -> list[Tensor]:
        net, convolve = self.description, self.factory.backend.convolve
        filters = map(share, self.filters.squeeze(1).split(self.qkv_widths))
        sizes, has_unit_length = (net.key_dim, net.key_dim, net.value_dim), (True, True, False)
        return [
            convolve(inputs.unflatten(1, (-1, size)), weights, positions, normalizes)
            for inputs, weights, size, normalizes in zip(qkv, filters, sizes, has_unit_length, strict=True)
        ]

    def _log_decays(self, steps: Tensor, share: _Share = _all_heads) -> Tensor:
        return -share(self.log_rates).float().exp() * F.softplus(steps.float() + share(self.step_offsets))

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
