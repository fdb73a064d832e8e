"""Transformer Engine's layers and fused attention, with our Triton kernels between them."""

import dataclasses
from functools import partial
from typing import Any

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from megatron.core.extensions import transformer_engine as layers
from torch import Tensor
from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention as te_attention

from nemo_lite import console
from nemo_lite.backends import kernels
from nemo_lite.backends.base import Backend
from nemo_lite.backends.runtime import Runtime
from nemo_lite.backends.torch_layers import TorchAttention, torch_backend
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.micro_batch import Attending, build_micro_batch
from nemo_lite.data.packing import Packing
from nemo_lite.errors import NemoLiteError
from nemo_lite.model.architecture import Architecture
from nemo_lite.parallel.layout import Layout, round_up


class FusedAttention(layers.TEDotProductAttention):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attending: Attending) -> Tensor:
        context = _attend(self, query, key, value, attending)
        if _last_kernel() is None:
            raise NemoLiteError(
                "Transformer Engine has no fused attention for a batch: use model.backend=torch."
            )
        return context

    def train(self, mode: bool = True) -> "FusedAttention":
        return self  # with no dropout, scoring can use the kernels that training has compiled


def _attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, attending: Attending) -> Tensor:
    """Padded rows go as a pack too: in their own format, each new length would compile a kernel."""
    # Under CP, Transformer Engine passes the keys round the ranks itself.
    mask, key_bounds = "padding_causal", attending.slot_bounds
    if attending.key_places is not None:
        mask, key_bounds = "padding_causal_bottom_right", attending.key_bounds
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
    _, queries, keys = batch.attending.sizes
    query, key, value = (
        torch.zeros(*shape, model.head_dim, device=device, dtype=dtype, requires_grad=True)
        for shape in ((queries, heads), (keys, kv_heads), (keys, kv_heads))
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


def _to_fp8(kind: Any, limit: float, values: Tensor, largest: Tensor) -> Tensor:
    """Current scaling, without the pass over `values` that would find their largest magnitude again."""
    scale = (limit / largest.clamp(min=1e-30)).view(1)
    return te.Float8Quantizer(scale, largest.view(1), kind)(values)


def _fp8_swiglu(both: Tensor) -> Tensor:
    forward, backward = (
        partial(_to_fp8, tex.DType.kFloat8E4M3, 448.0),
        partial(_to_fp8, tex.DType.kFloat8E5M2, 57344.0),
    )
    return kernels.swiglu(both, forward, backward)


def te_backend(
    model: Architecture, packing: Packing, device: torch.device, runtime: Runtime, lora: bool
) -> Backend:
    dtype = runtime.dtype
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
        compiles_attention=kernel is not None,
        split_and_rotate=kernels.split_and_rotate,
        swiglu=_fp8_swiglu if runtime.scaling == "current" and not lora else kernels.swiglu,
        chunk_logits=2**29,
        log_sum_exp=kernels.log_sum_exp,
        logit_gradients=kernels.logit_gradients,
        add_weight_gradient=_add_weight_gradient,
    )
