"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434).

Training expands each token's latent to a key and a value for every head. Generation caches only the latent:
it moves the keys' expansion into the queries, and applies the values' after the attention.
"""

from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor, nn

from nemo_lite.families.layers import LATENT_NORM_EPS, LatentAttention
from nemo_lite.model.attention import choose_kernels, output_linear
from nemo_lite.model.factory import BatchContext, LayerFactory


class LatentSelfAttention(nn.Module):
    def __init__(self, attention: LatentAttention, factory: LayerFactory) -> None:
        super().__init__()
        self.description, self.factory, self.tp = attention, factory, factory.groups.tp
        self.qkv = factory.first_linear(sum(attention.projections.values()))
        # Each TP rank expands the latents for its own heads only, so the gains' gradients are summed.
        if attention.query_rank:
            self.q_gain = factory.parameter(attention.query_rank, sum_gradients_across_tp_domain=True)
            self.q_up = factory.inner_linear(attention.query_rank, attention.heads * attention.head_dim)
        self.kv_gain = factory.parameter(attention.latent_dim, sum_gradients_across_tp_domain=True)
        self.kv_up = factory.inner_linear(attention.latent_dim, attention.expanded_width)
        self.out = output_linear(attention, factory)
        self.kernels = choose_kernels(attention, factory)
        self.label = self.kernels.label

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        mixed = self.factory.maybe_recomputed(partial(self._attend, context), self.qkv(hidden)[0])
        return self.out(mixed.unsqueeze(1))[0]

    def _attend(self, context: BatchContext, projected: Tensor) -> Tensor:
        attention, ranks = self.description, self.tp.size()
        query, latent = projected.split([width // ranks for width in attention.projections.values()], 2)
        if attention.query_rank:
            query = self.q_up(_normed(self._whole(query), self.q_gain))[0]
        latent, rotary_key = self._whole(latent).split([attention.latent_dim, attention.rotary_dim], 2)
        query, latent = query.view(len(query), -1, attention.head_dim), _normed(latent, self.kv_gain)
        if context.cache is not None:
            return self._attend_cached(query, latent, rotary_key[:, 0], context)
        spans, expanded = context.batch.spans, self.kv_up(latent)[0].view(*query.shape[:2], -1)
        heads = self.factory.backend.join_latent_heads(
            query,
            expanded,
            rotary_key[:, 0],
            *context.rotations[attention.rope],
            attention.is_interleaved,
            spans,
        )
        return self.kernels.choose(spans)(*heads, spans)

    def _attend_cached(
        self, query: Tensor, latent: Tensor, rotary_key: Tensor, context: BatchContext
    ) -> Tensor:
        attention, backend, cache = self.description, self.factory.backend, context.cache
        assert cache is not None
        plain_dim = attention.head_dim - attention.rotary_dim
        expansion = self._expansion(latent).unflatten(0, (query.shape[1], -1))
        to_keys, to_values = expansion.tensor_split([plain_dim], 1)
        plain, rotary = query.tensor_split([plain_dim], 2)
        query = torch.cat([(plain.transpose(0, 1) @ to_keys).transpose(0, 1), rotary], 2)
        query, key, _ = backend.join_latent_heads(
            query, latent, rotary_key, *context.rotations[attention.rope], attention.is_interleaved, None
        )
        stored = cache.memory[self][0], cache.paged[attention]
        mixed = backend.attend_cached(query, key, None, *stored, attention, None)
        return (mixed.view(*query.shape[:2], -1).transpose(0, 1) @ to_values.mT).transpose(0, 1).flatten(1)

    def _expansion(self, like: Tensor) -> Tensor:
        """The matrix of `kv_up`. Where an adapter, NF4 or GTP hides it, the layer is run on the identity."""
        if not (
            hasattr(self.kv_up, "adapter") or self.factory.quantizes or self.factory.ranks.layout.gtp > 1
        ):
            return self.kv_up.weight.data
        identity = torch.eye(self.description.latent_dim, dtype=like.dtype, device=like.device)
        return self.kv_up(identity[:, None])[0][:, 0].T

    def _whole(self, share: Tensor) -> Tensor:
        """Each TP rank projects a share of a latent, and reads all of it. So the backward pass sums."""
        if self.tp.size() == 1:
            return share
        return all_gather_last_dim_from_tensor_parallel_region(share.contiguous(), group=self.tp)


def _normed(latent: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(latent.contiguous(), gain.shape, gain, LATENT_NORM_EPS)
