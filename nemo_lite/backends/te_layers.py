"""Transformer Engine's layers and fused attention, with our Triton kernels between them."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from megatron.core.extensions import transformer_engine as layers
from torch import Tensor
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from nemo_lite.backends.base import AttentionKernel, Backend
from nemo_lite.backends.kernels import activation
from nemo_lite.backends.runtime import Runtime
from nemo_lite.backends.te_attention import TEAttention, fused_kernels
from nemo_lite.backends.torch_attention import LARGEST_FLASH_HEAD
from nemo_lite.batching.packing import Packing
from nemo_lite.families.layers import Activation, Attention
from nemo_lite.support import console


def _add_weight_gradient(total: Tensor, logit_grads: Tensor, hidden: Tensor) -> None:
    layers.te_general_gemm(
        hidden, logit_grads, out_dtype=total.dtype, layout="NT", out=total, grad=True, accumulate=True
    )


def _to_fp8(kind: Any, limit: float, values: Tensor, largest: Tensor) -> Tensor:
    """Current scaling, without the pass over `values` that would find their largest magnitude again."""
    return te.Float8Quantizer(limit / largest, largest, kind)(values)


def _fp8_glu(both: Tensor, kind: Activation) -> Tensor:
    if not FP8GlobalStateManager.is_fp8_enabled():  # Generation runs in bf16.
        return activation.glu(both, kind)
    forward = partial(_to_fp8, tex.DType.kFloat8E4M3, 448.0)
    backward = partial(_to_fp8, tex.DType.kFloat8E5M2, 57344.0)
    return activation.glu(both, kind, forward, backward)


def with_transformer_engine(
    base: Backend, packing: Packing, device: torch.device, runtime: Runtime, lora: bool
) -> Backend:
    @cache
    def attention_kernels(attention: Attention) -> list[type[AttentionKernel]]:
        fallback = base.attention_kernels(attention)
        # cuDNN's deterministic backward pass needs a workspace that long rows outgrow. torch's has no limit.
        if torch.are_deterministic_algorithms_enabled():
            return fallback
        if attention.scores.traits - TEAttention.traits or attention.head_dim > LARGEST_FLASH_HEAD:
            return fallback
        if not (fused := fused_kernels(attention, packing, device)):
            console.warn(
                f"Transformer Engine has no fused attention for this run, so {fallback[-1].label} is used. "
                "NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 prints why."
            )
        return fused + fallback

    return replace(
        base,
        name="Transformer Engine",
        column_linear=layers.TEColumnParallelLinear,
        row_linear=layers.TERowParallelLinear,
        norm_and_column_linear=layers.TELayerNormColumnParallelLinear,
        norm=layers.TENorm,
        attention_kernels=attention_kernels,
        glu=_fp8_glu if runtime.scaling == "current" and not lora else base.glu,
        add_weight_gradient=_add_weight_gradient,
    )
