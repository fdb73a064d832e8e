"""This rank's part of Megatron's `GPTModel`, built in one place and with no weights in it yet."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import generalized_tensor_parallelism as gtp
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.backends.runtime import Runtime
from nemo_lite.model.layers import block_spec
from nemo_lite.model.lora import add_adapters
from nemo_lite.model.readout import ScoreHead
from nemo_lite.parallel.groups import ProcessGroups
from nemo_lite.parallel.layout import Layout
from nemo_lite.training.prepared_run import PreparedRun

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}
_FP8_RECIPES = {"current": "tensorwise", "delayed": "delayed", "blockwise": "blockwise"}


def build_gpt(prepared: PreparedRun, runtime: Runtime, backend: Backend, groups: ProcessGroups) -> GPTModel:
    model, settings, layout = prepared.architecture, prepared.settings, groups.layout
    lora, stage = settings.peft.is_lora, groups.collection.pp.rank()
    if layout.gtp > 1:
        gtp._destroy_gtp_state()  # its buffers and chains are global, and may be an earlier run's
        # A recomputed layer would prefetch a weight that is not used next, into a buffer that others share.
        prefetch = settings.model.recompute == "none"
        gtp.update_gtp_config(calculate_per_token_loss=True, weight_prefetch=prefetch)
    fuse_norms = runtime.fuses_norms(settings, model, layout)
    gpt = GPTModel(
        _transformer_config(prepared, runtime, layout),
        block_spec(model, backend, model.layers // layout.pp, stage == layout.pp - 1, fuse_norms),
        vocab_size=layout.padded_vocab(model.vocab_size),
        max_sequence_length=model.context_length,
        pre_process=stage == 0,
        post_process=stage == layout.pp - 1,
        share_embeddings_and_output_weights=model.tied and prepared.head_size is None,
        position_embedding_type="none",  # RotaryAttention applies them
        pg_collection=groups.collection,
    )
    if gpt.pre_process and gpt.config.gradient_accumulation_fusion:
        # Both uses of a tied weight add to main_grad themselves, so no dense gradient is ever made.
        gpt.embedding.word_embeddings.weight.zero_out_wgrad = False
    if gpt.pre_process and model.pad_token_id is not None:
        part = groups.collection.tp.rank() if layout.sequence_parallel else 0
        gpt.embedding.register_forward_hook(
            partial(_hold_pad_row, model.pad_token_id, part), with_kwargs=True
        )
    if lora:
        add_adapters(gpt, model, settings.peft, groups.collection.tp)
    if gpt.post_process and prepared.head_size is not None:
        gpt.output_layer.weight.data = torch.empty(0)  # GTP keeps a reference to it
        gpt.output_layer = ScoreHead(model.hidden_size, prepared.head_size, runtime.dtype)
    if layout.gtp > 1:
        gtp.classify_gtp_remat_chains([gpt])
    return gpt


def _hold_pad_row(pad: int, part: int, _module: Any, _args: Any, inputs: Any, embedded: Tensor) -> Tensor:
    """As transformers' `padding_idx`: looking the pad token up gives its row no gradient.

    Chat models often end their turns in it. Under SP, `embedded` is this rank's `part` of the tokens.
    """
    is_pad = inputs["input_ids"].view(-1, len(embedded), 1, 1)[part] == pad
    return torch.where(is_pad, embedded.detach(), embedded)


def release_model(wrapped: Any) -> None:
    wrapped.grad_accs.clear()
    ours = {id(parameter) for parameter in wrapped.parameters()}
    for parameter in wrapped.parameters():
        vars(parameter).pop("_grad_accum_node", None)
    gtp._GTP_PARAMS[:] = [parameter for parameter in gtp._GTP_PARAMS if id(parameter) not in ours]


def _transformer_config(prepared: PreparedRun, runtime: Runtime, layout: Layout) -> TransformerConfig:
    model, uses_te = prepared.architecture, runtime.backend == "te"
    fp8: dict[str, Any] = {}
    if runtime.scaling is not None:
        fp8 = {"fp8": "hybrid", "fp8_recipe": _FP8_RECIPES[runtime.scaling]}
        fp8["disable_parameter_transpose_cache"] = layout.gtp > 1  # it would keep every gathered weight
        fp8 |= {"fp8_amax_history_len": 64, "fp8_amax_compute_algo": "max"}
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        qk_layernorm=model.family.qk_norm,
        add_qkv_bias=model.family.qkv_bias,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        use_te_activation_func=True,  # it means: take the activation from the spec
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        tensor_parallel_num_weight_shards=layout.tp * layout.gtp,
        sequence_parallel=layout.sequence_parallel,
        context_parallel_size=layout.cp,
        pipeline_model_parallel_size=layout.pp,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even with no experts
        batch_p2p_sync=False,
        # Gradients are then summed over ranks and never averaged: the task has divided once already.
        calculate_per_token_loss=True,
        bf16=runtime.dtype == torch.bfloat16,
        params_dtype=runtime.dtype,
        pipeline_dtype=runtime.dtype,
        transformer_impl="transformer_engine" if uses_te else "local",
        # Under GTP, Transformer Engine 2.21 would hand autograd a gradient of the gathered weight's shape.
        gradient_accumulation_fusion=uses_te and layout.gtp == 1,
        use_cpu_initialization=runtime.device_type == "cpu",
        perform_initialization=False,
        **fp8,
        **_RECOMPUTE[prepared.settings.model.recompute],
    )
