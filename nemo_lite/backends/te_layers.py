"""Transformer Engine's layers and fused attention, with our Triton kernels between them."""

import dataclasses
from typing import Any

import torch
import transformer_engine.pytorch as te
from megatron.core.extensions import transformer_engine as layers
from torch import Tensor
from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention as te_attention

from nemo_lite import console
from nemo_lite.backends import kernels
from nemo_lite.backends.base import Backend
from nemo_lite.backends.torch_layers import TorchAttention, torch_backend
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.micro_batch import Attending, build_micro_batch
from nemo_lite.data.packing import Packing
from nemo_lite.errors import NemoLiteError
from nemo_lite.model.architecture import Architecture
from nemo_lite.parallel.layout import Layout


class FusedAttention(layers.TEDotProductAttention):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attending: Attending) -> Tensor:
        context = _attend(self, query, key, value, attending)
        if _last_kernel() is None:
            raise NemoLiteError(
                "Transformer Engine has no fused attention for a batch: use model.backend=torch."
            )
        return context


def _attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, attending: Attending) -> Tensor:
    forward = te.DotProductAttention.forward
    if attending.padded_rows:
        rows = (x.unflatten(0, (attending.padded_rows, -1)) for x in (query, key, value))
        return forward(attention, *rows, qkv_format="bshd", attn_mask_type="causal").flatten(0, 1)
    mask, key_bounds = "padding_causal", attending.slot_bounds
    # Under CP, Transformer Engine passes the keys round the ranks itself.
    if attending.key_index is not None and attention.cp_group is None:
        key, value = (x.index_select(0, attending.key_index) for x in (key, value))
        mask, key_bounds = "padding_causal_bottom_right", attending.key_bounds
    longest = max(1 << (attending.longest_slot - 1).bit_length(), 64)
    if attention.cp_group is not None:
        longest = attending.longest_slot
    return forward(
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
    chosen = te_attention._attention_backends
    if chosen["use_flash_attention"]:
        return f"FlashAttention {chosen['flash_attention_backend']}"
    return "cuDNN fused attention" if chosen["use_fused_attention"] else None


def _probe(model: Architecture, packing: Packing, device: torch.device, dtype: torch.dtype) -> str | None:
    """The fused kernel that Transformer Engine has for this run's kind of batch, if any."""
    sequence = TokenSequence(*(torch.zeros(64, dtype=kind).numpy() for kind in (torch.int32, torch.bool)))
    pair = Example((sequence, sequence), 16, torch.zeros(0).numpy())
    batch = build_micro_batch([pair], [0], dataclasses.replace(packing, layout=Layout()), 0).to(device)
    heads, kv_heads = model.heads // packing.layout.tp, model.kv_heads // packing.layout.tp
    shapes = [(len(batch.tokens), count, model.head_dim) for count in (heads, kv_heads, kv_heads)]
    query, key, value = (
        torch.zeros(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes
    )
    try:
        _attend(te.DotProductAttention(heads, model.head_dim, kv_heads), query, key, value, batch.attending)
    except ValueError:  # it has no kernel at all
        return None
    return _last_kernel()


def _add_weight_gradient(total: Tensor, logit_grads: Tensor, hidden: Tensor) -> None:
    layers.te_general_gemm(
        hidden, logit_grads, out_dtype=total.dtype, layout="NT", out=total, grad=True, accumulate=True
    )


def te_backend(model: Architecture, packing: Packing, device: torch.device, dtype: torch.dtype) -> Backend:
    kernel = _probe(model, packing, device, dtype) if dtype == torch.bfloat16 else None
    fallback = torch_backend(device, dtype).attention_kernel
    if kernel is None and dtype == torch.bfloat16:
        console.warn(
            f"Transformer Engine has no fused attention for this run, so {fallback} is used. "
            "NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 prints why."
        )
    return Backend(
        name="Transformer Engine",
        attention_kernel=kernel or fallback,
        column_linear=layers.TEColumnParallelLinear,
        row_linear=layers.TERowParallelLinear,
        norm_and_column_linear=layers.TELayerNormColumnParallelLinear,
        norm=layers.TENorm,
        core_attention=FusedAttention if kernel else TorchAttention,
        split_and_rotate=kernels.split_and_rotate,
        swiglu=kernels.swiglu,
        chunk_logits=2**29,
        log_sum_exp=kernels.log_sum_exp,
        logit_gradients=kernels.logit_gradients,
        add_weight_gradient=_add_weight_gradient,
    )
