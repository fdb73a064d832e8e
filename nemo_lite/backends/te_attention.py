"""Transformer Engine's fused attention. Padded rows go as a pack too, or each length would compile."""

import dataclasses
from typing import Any

import numpy as np
import torch
import transformer_engine.pytorch as te
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention
from transformer_engine.pytorch.cpp_extensions import fused_attn

from nemo_lite.backends.base import AttentionKernel
from nemo_lite.batching.micro_batch import AttentionSpans, build_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.families.layers import Attention
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up


class CudnnAttention(AttentionKernel):
    """cuDNN's kernel, called directly. Choosing it again in every layer is a tenth of the host's work."""

    label, traits = "cuDNN fused attention", {"scale"}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans) -> Tensor:
        return _Cudnn.apply(query, key, value, spans, self.scale).flatten(1)


class TEAttention(AttentionKernel):
    """Transformer Engine picks the kernel. Under CP it also passes the keys round the ranks itself."""

    label, traits = "Transformer Engine's fused attention", {"scale"}

    def __init__(self, attention: Attention, config: Any, groups: Any) -> None:
        super().__init__(attention, config, groups)
        sizes = {"k_channels": attention.head_dim, "v_channels": attention.value_dim}
        self.te = TEDotProductAttention(
            config, 1, AttnMaskType.causal, "self", softmax_scale=self.scale, pg_collection=groups, **sizes
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans) -> Tensor:
        context = _attend(self.te, query, key, value, spans)
        if _last_kernel() is None:
            raise NemoLiteError(
                "Transformer Engine has no fused attention for a batch: use model.backend=torch."
            )
        return context


def _mask_and_key_bounds(spans: AttentionSpans) -> tuple[str, Tensor]:
    if spans.key_places is not None:
        return "padding_causal_bottom_right", spans.key_bounds
    return "padding_causal", spans.slot_bounds


class _Cudnn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans, scale: float
    ) -> Tensor:
        (mask, key_bounds), longest = _mask_and_key_bounds(spans), round_up(spans.longest_slot, 64)
        ctx.sizes = longest, longest, spans.slot_bounds, key_bounds
        ctx.options = {
            "fused_attention_backend": fused_attn.FusedAttnBackend["F16_arbitrary_seqlen"],
            "cu_seqlens_q_padded": spans.slot_bounds,
            "cu_seqlens_kv_padded": key_bounds,
            "qkv_layout": "thd_thd_thd",
            "o_format": "thd",
            "attn_mask_type": mask,
            "attn_scale": scale,
            "window_size": (-1, 0),
        }
        context, statistics = fused_attn.fused_attn_fwd(
            True, *ctx.sizes, query, key, value, query.dtype, **ctx.options
        )
        ctx.save_for_backward(query, key, value, context, *statistics)
        return context

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        options = ctx.options | {"do_format": "thd", "dqkv_layout": "thd_thd_thd"}
        grads = fused_attn.fused_attn_bwd(
            *ctx.sizes, *saved[:4], grad.contiguous(), grad.dtype, list(saved[4:]), **options
        )
        return *grads[:3], None, None


def _attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans) -> Tensor:
    mask, key_bounds = _mask_and_key_bounds(spans)
    longest = spans.longest_slot if attention.cp_group else round_up(spans.longest_slot, 64)
    return te.DotProductAttention.forward(
        attention,
        query,
        key,
        value,
        qkv_format="thd",
        attn_mask_type=mask,
        cu_seqlens_q=spans.slot_bounds,
        cu_seqlens_kv=key_bounds,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def _last_kernel() -> str | None:
    chosen = dot_product_attention._attention_backends
    return "flash" if chosen["use_flash_attention"] else "cudnn" if chosen["use_fused_attention"] else None


def fused_kernels(model: Attention, packing: Packing, device: torch.device) -> list[type[AttentionKernel]]:
    """The fused bf16 kernels for this run's kind of batch, found by trying a small one."""
    sequence = TokenSequence(np.zeros(64, np.int32), np.zeros(64, bool))
    pair = Example((sequence, sequence), 16, np.zeros(0, np.float32))
    batch = build_micro_batch([pair], [0], dataclasses.replace(packing, layout=Layout()), 0).to(device)
    heads, kv_heads = model.heads // packing.layout.tp, model.local_kv_heads(packing.layout.tp)
    _, queries, keys = batch.spans.sizes
    sizes = model.head_dim, model.value_dim
    query, key, value = (
        torch.zeros(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        for shape in ((queries, heads, model.head_dim), *((keys, kv_heads, size) for size in sizes))
    )
    try:
        _attend(te.DotProductAttention(heads, sizes, kv_heads), query, key, value, batch.spans)
    except ValueError:  # Transformer Engine has no kernel at all.
        return []
    if _last_kernel() != "cudnn" or packing.layout.cp > 1:
        return [TEAttention] if _last_kernel() else []
    return [CudnnAttention]
