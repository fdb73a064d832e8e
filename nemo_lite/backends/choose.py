"""The back end that a run gets."""

from dataclasses import replace

import torch

from nemo_lite.backends.base import AttentionKernel, Backend
from nemo_lite.backends.runtime import Runtime
from nemo_lite.backends.torch_attention import FlashAttention, PlainAttention
from nemo_lite.backends.torch_layers import torch_backend
from nemo_lite.batching.packing import Packing
from nemo_lite.families.layers import Attention


def choose_backend(runtime: Runtime, packing: Packing, device: torch.device, is_lora: bool) -> Backend:
    backend = torch_backend(device, runtime.dtype)
    if not runtime.has_kernels:
        return backend
    from nemo_lite.backends.kernels import attention, with_kernels
    from nemo_lite.backends.kernels.delta_rule import fastest_delta_rule

    backend = replace(with_kernels(backend), tunes_for_each_size=True)
    if runtime.backend == "te":
        from nemo_lite.backends.te_layers import with_transformer_engine

        backend = with_transformer_engine(backend, packing, device, runtime, is_lora)

    def attention_kernels(layer: Attention) -> list[type[AttentionKernel]]:
        others = backend.attention_kernels(layer)
        has_cudnn = others[0] not in (FlashAttention, PlainAttention)
        return attention.own_kernels(layer, has_cudnn) + others

    return replace(backend, attention_kernels=attention_kernels, delta_rule=fastest_delta_rule)
