"""Self-attention with RoPE by each token's own position, which serves packs, CP and shared prompts alike."""

import copy
from functools import partial

from torch import Tensor, nn

from nemo_lite.backends.base import HeadNorms
from nemo_lite.families.layers import Attention
from nemo_lite.model.parts import BatchContext, Parts


class SelfAttention(nn.Module):
    def __init__(self, attention: Attention, parts: Parts) -> None:
        super().__init__()
        self.description, self.parts = attention, parts
        heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
        self.local_kv_heads = kv_heads // parts.groups.tp.size()
        self.qkv = parts.first_linear((heads + 2 * kv_heads) * head_dim, attention.qkv_bias)
        self.out = parts.last_linear(heads * head_dim)
        if parts.config.fp8 and parts.config.fp8_recipe != "delayed":
            self.out.save_original_input = (
                True  # The kernel keeps that tensor anyway, so no FP8 copy is kept.
            )
        if attention.qk_norm:
            # Each TP rank sees only its own heads.
            self.q_gain, self.k_gain = (
                parts.parameter(head_dim, sum_gradients_across_tp_domain=True) for _ in "qk"
            )
        config = copy.copy(parts.config)
        config.num_attention_heads, config.num_query_groups, config.kv_channels = heads, kv_heads, head_dim
        kinds = parts.backend.kernels_for(attention)
        self.kernels = nn.ModuleList(kind(attention, config, parts.groups) for kind in kinds)

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        qkv = self.qkv(hidden)[0]
        qkv = qkv.view(len(qkv), -1, self.description.head_dim)
        mixed = self.parts.maybe_recomputed(partial(self._attend, context), qkv)
        return self.out(mixed.unsqueeze(1))[0]

    def _attend(self, context: BatchContext, qkv: Tensor) -> Tensor:
        spans, (cos, sin) = context.batch.spans, context.rotations[self.description.rope]
        norms = (
            HeadNorms(self.q_gain, self.k_gain, self.parts.config.layernorm_epsilon)
            if self.description.qk_norm
            else None
        )
        heads = self.parts.backend.split_and_rotate(qkv, self.local_kv_heads, cos, sin, spans, norms)
        return next(kernel for kernel in self.kernels if kernel.suits(spans))(*heads, spans)  # type: ignore[operator]
