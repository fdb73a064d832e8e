"""Self-attention with RoPE by each token's own position, which serves packs, CP and shared prompts alike."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor, nn

from nemo_lite.backends.base import AttentionChoice, HeadNorms
from nemo_lite.families.layers import Attention
from nemo_lite.model.factory import BatchContext, LayerFactory


def output_linear(attention: Attention, factory: LayerFactory) -> Any:
    linear = factory.last_linear(attention.heads * attention.value_dim, attention.out_bias)
    if factory.config.fp8 and factory.config.fp8_recipe != "delayed" and not attention.is_gated:
        # The kernel keeps that tensor anyway, so no FP8 copy of it is kept.
        linear.save_original_input = True
    return linear


def choose_kernels(attention: Attention, factory: LayerFactory) -> AttentionChoice:
    config = copy.copy(factory.config)
    config.num_attention_heads, config.kv_channels = attention.heads, attention.head_dim
    config.num_query_groups = max(attention.kv_heads, factory.groups.tp.size())
    return AttentionChoice(attention, factory.backend.kernels_for, config, factory.groups)


class SelfAttention(nn.Module):
    def __init__(self, attention: Attention, factory: LayerFactory) -> None:
        super().__init__()
        self.description, self.factory, self.tp = attention, factory, factory.groups.tp
        self.qkv = factory.first_linear(sum(attention.projections.values()), attention.qkv_bias)
        self.out = output_linear(attention, factory)
        if attention.qk_norm:
            # Each TP rank sees only its own heads.
            self.q_gain, self.k_gain = (
                factory.parameter(attention.head_dim, sum_gradients_across_tp_domain=True) for _ in "qk"
            )
        self.sinks = (
            factory.parameter(attention.heads // self.tp.size()) if attention.scores.has_sinks else None
        )
        self.kernels = choose_kernels(attention, factory)
        self.label = self.kernels.label

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        projected = self.qkv(hidden)[0].squeeze(1)
        mixed = self.factory.maybe_recomputed(partial(self._attend, context), projected)
        return self.out(mixed.unsqueeze(1))[0]

    def _attend(self, context: BatchContext, projected: Tensor) -> Tensor:
        attention, config, cache = self.description, self.factory.config, context.cache
        spans = None if cache else context.batch.spans
        qkv, gates = self._heads_and_gates(projected)
        norms = None
        if attention.qk_norm:
            is_centred = config.layernorm_zero_centered_gamma
            norms = HeadNorms(self.q_gain, self.k_gain, config.layernorm_epsilon, is_centred)
        query, key, value = self.factory.backend.split_and_rotate(
            qkv, attention.local_kv_heads(self.tp.size()), *context.rotations[attention.rope], spans, norms
        )
        if attention.value_norm:
            value = F.rms_norm(value, [attention.head_dim], eps=config.layernorm_epsilon)
        if cache:
            stored = cache.memory[self][0], cache.paged[attention]
            mixed = self.factory.backend.attend_cached(query, key, value, *stored, attention, self.sinks)
        else:
            sinks = [] if self.sinks is None else [self.sinks]
            mixed = self.kernels.choose(context.batch.spans)(query, key, value, spans, *sinks)
        return mixed if gates is None else mixed * gates.sigmoid().flatten(1)

    def _heads_and_gates(self, projected: Tensor) -> tuple[Tensor, Tensor | None]:
        """This rank's queries, keys and values as [T, all heads, d], and the gates of its queries."""
        attention, ranks = self.description, self.tp.size()
        if not (attention.is_gated or attention.keys_are_values or ranks > attention.kv_heads):
            return projected.unflatten(1, (-1, attention.head_dim)), None
        queries, *others = projected.split([width // ranks for width in attention.projections.values()], 1)
        if ranks > attention.kv_heads:
            others = [self._whole_head(share) for share in others]
        queries, gates = queries.unflatten(1, (-1, attention.head_dim)), None
        if attention.is_gated:
            queries, gates = queries.unflatten(1, (-1, 2)).unbind(2)
        keys, values = (others[index].unflatten(1, (-1, attention.head_dim)) for index in (0, -1))
        return torch.cat([queries, keys, values], 1), gates

    def _whole_head(self, share: Tensor) -> Tensor:
        """Each rank projects only a share of a key-value head, so that no weight is held twice.

        The backward pass sums over the ranks that attend to the same head.
        """
        heads = all_gather_last_dim_from_tensor_parallel_region(share.contiguous(), group=self.tp)
        return heads.chunk(self.description.kv_heads, 1)[
            self.tp.rank() * self.description.kv_heads // self.tp.size()
        ]
