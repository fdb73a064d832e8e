"""Transformer Engine's fused attention. Padded rows go as a pack too, or each length would compile."""

import dataclasses
from typing import Any

import numpy as np
import torch
import transformer_engine.pytorch as te
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from torch import Tensor
from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention
from transformer_engine.pytorch.cpp_extensions import fused_attn

from nemo_lite.backends.kernels import attention as triton_attention
from nemo_lite.batching.micro_batch import AttentionSpans, build_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.families.architecture import Architecture
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up

_CUDNN = "cuDNN fused attention"
_TRITON_OR_CUDNN = f"a Triton kernel for short sequences, else {_CUDNN}"


class FusedAttention(TEDotProductAttention):
    def __init__(self, kernel: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.calls_triton = kernel == _TRITON_OR_CUDNN
        has_cudnn = kernel in (_CUDNN, _TRITON_OR_CUDNN)
        self.calls_cudnn = has_cudnn and self.cp_group is None and not self.deterministic

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attending: AttentionSpans) -> Tensor:
        if self.calls_triton and attending.is_short:
            return triton_attention.attend(query, key, value, attending)
        if self.calls_cudnn:
            return _Cudnn.apply(query, key, value, attending).flatten(1)
        context = _attend(self, query, key, value, attending)
        if _last_kernel() is None:
            raise NemoLiteError(
                "Transformer Engine has no fused attention for a batch: use model.backend=torch."
            )
        return context


def _mask_and_key_bounds(attending: AttentionSpans) -> tuple[str, Tensor]:
    if attending.key_places is not None:
        return "padding_causal_bottom_right", attending.key_bounds
    return "padding_causal", attending.slot_bounds


class _Cudnn(torch.autograd.Function):
    """The kernel itself. Choosing it again in every layer is a tenth of the host's work in a step."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, attending: AttentionSpans) -> Tensor:
        (mask, key_bounds), longest = _mask_and_key_bounds(attending), round_up(attending.longest_slot, 64)
        ctx.sizes = longest, longest, attending.slot_bounds, key_bounds
        ctx.options = {
            "fused_attention_backend": fused_attn.FusedAttnBackend["F16_arbitrary_seqlen"],
            "cu_seqlens_q_padded": attending.slot_bounds,
            "cu_seqlens_kv_padded": key_bounds,
            "qkv_layout": "thd_thd_thd",
            "o_format": "thd",
            "attn_mask_type": mask,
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
        return *grads[:3], None


def _attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, attending: AttentionSpans) -> Tensor:
    """Under CP, Transformer Engine passes the keys round the ranks itself."""
    mask, key_bounds = _mask_and_key_bounds(attending)
    longest = attending.longest_slot if attention.cp_group else round_up(attending.longest_slot, 64)
    return te.DotProductAttention.forward(
        attention,
        query,
        key,
        value,
        qkv_format="thd",
        attn_mask_type=mask,
        cu_seqlens_q=attending.slot_bounds,
        cu_seqlens_kv=key_bounds,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def _last_kernel() -> str | None:
    chosen = dot_product_attention._attention_backends
    if chosen["use_flash_attention"]:
        return f"FlashAttention {chosen['flash_attention_backend']}"
    return _CUDNN if chosen["use_fused_attention"] else None


def find_kernel(model: Architecture, packing: Packing, device: torch.device) -> str | None:
    """The fused bf16 kernel for this run's kind of batch, if Transformer Engine has one."""
    sequence = TokenSequence(np.zeros(64, np.int32), np.zeros(64, bool))
    pair = Example((sequence, sequence), 16, np.zeros(0, np.float32))
    batch = build_micro_batch([pair], [0], dataclasses.replace(packing, layout=Layout()), 0).to(device)
    heads, kv_heads = model.heads // packing.layout.tp, model.kv_heads // packing.layout.tp
    _, queries, keys = batch.attending.sizes
    query, key, value = (
        torch.zeros(*shape, model.head_dim, device=device, dtype=torch.bfloat16, requires_grad=True)
        for shape in ((queries, heads), (keys, kv_heads), (keys, kv_heads))
    )
    try:
        _attend(te.DotProductAttention(heads, model.head_dim, kv_heads), query, key, value, batch.attending)
    except ValueError:  # it has no kernel at all
        return None
    kernel, is_hopper = _last_kernel(), torch.cuda.get_device_capability(device) == (9, 0)
    # Ours gains nothing on heads of 128, and has been timed on no other kind of GPU.
    if kernel == _CUDNN and is_hopper and model.head_dim == 64 and packing.layout.cp == 1:
        return _TRITON_OR_CUDNN
    return kernel
