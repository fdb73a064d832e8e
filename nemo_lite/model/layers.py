"""The layer spec: Megatron's transformer layer, filled with a back end's parts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import fp8_utils, tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from nemo_lite.backends.base import Backend
from nemo_lite.batching.micro_batch import AttentionSpans
from nemo_lite.batching.packing import last_layer_rows
from nemo_lite.families.architecture import Architecture


@dataclass
class Positions(PackedSeqParams):
    """It travels with the call, not on a module, as a pipeline has several micro-batches in flight."""

    attending: AttentionSpans | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    read: Tensor | None = None  # the tokens whose final hidden state is needed; None keeps all


class RotaryAttention(SelfAttention):
    """RoPE by each token's own position, which serves packs, CP chunks and shared prompts alike."""

    def __init__(self, backend: Backend, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.split_and_rotate = backend.split_and_rotate

    def forward(self, hidden: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        attending = packed_seq_params.attending
        qkv, _bias = self.linear_qkv(hidden)
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        if self.q_layernorm is not None:
            query, key, value = qkv.split([qkv.shape[2] - 2, 1, 1], dim=2)
            query, key = self.q_layernorm(query.contiguous()), self.k_layernorm(key.contiguous())
            qkv = torch.cat([query, key, value], dim=2)

        def attend(qkv: Tensor) -> Tensor:
            query, key, value = self.split_and_rotate(
                qkv, packed_seq_params.cos, packed_seq_params.sin, attending
            )
            return self.core_attention(query, key, value, attending)

        recompute = self.checkpoint_core_attention and self.training
        context = tensor_parallel.checkpoint(attend, False, qkv) if recompute else attend(qkv)
        return self.linear_proj(context.unsqueeze(1))


class LastLayer(TransformerLayer):
    """No token looks at another after this attention, so its MLP runs only on those that are read."""

    def _forward_mlp(self, hidden: Tensor, *args: Any, packed_seq_params: Any, **kwargs: Any) -> Tensor:
        if (read := packed_seq_params.read) is not None:
            hidden = hidden.index_select(
                0, nn.functional.pad(read, (0, last_layer_rows(len(read)) - len(read)))
            )
        return super()._forward_mlp(hidden, *args, packed_seq_params=packed_seq_params, **kwargs)


class SwiGLU(nn.Module):
    def __init__(self, backend: Backend, config: Any) -> None:
        super().__init__()
        self.swiglu = backend.swiglu

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return self.swiglu(gate_and_up)


def run_on_zeros(layer: Any, tokens: int, positions: Positions) -> None:
    """Forward and backward, with none of DDP's gradient hooks fired."""
    config = layer.config
    hidden = torch.zeros(
        tokens,
        1,
        config.hidden_size,
        dtype=config.params_dtype,
        device=torch.cuda.current_device(),
        requires_grad=True,
    )
    with fp8_utils.get_fp8_context(config):
        output, _ = layer(hidden, attention_mask=None, packed_seq_params=positions)
    torch.autograd.grad(output, hidden, torch.zeros_like(output))


def block_spec(
    model: Architecture, backend: Backend, layers: int, is_last_stage: bool, fuse_norms: bool
) -> Any:
    norm = IdentityOp if fuse_norms else backend.residual_norm
    column_linear = backend.norm_and_column_linear if fuse_norms else backend.column_linear
    qk_norm = backend.norm if model.family.qk_norm else None
    attention = ModuleSpec(
        module=RotaryAttention,
        params={"attn_mask_type": AttnMaskType.causal, "backend": backend},
        submodules=SelfAttentionSubmodules(
            linear_qkv=column_linear,
            core_attention=backend.core_attention,
            linear_proj=backend.row_linear,
            q_layernorm=qk_norm,
            k_layernorm=qk_norm,
        ),
    )
    mlp = MLPSubmodules(
        linear_fc1=column_linear, linear_fc2=backend.row_linear, activation_func=partial(SwiGLU, backend)
    )
    layer = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=attention,
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp=partial(MLP.as_mlp_submodule, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )
    kinds = [TransformerLayer] * (layers - 1) + [LastLayer if is_last_stage else TransformerLayer]
    specs = [ModuleSpec(module=kind, submodules=layer) for kind in kinds]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=backend.norm)
