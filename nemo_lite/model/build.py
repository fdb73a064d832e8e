"""This rank's part of Megatron's `GPTModel`, built in one place and with no weights in it yet."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import generalized_tensor_parallelism as gtp
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.backends.megatron_private import reset_gtp
from nemo_lite.backends.runtime import Runtime
from nemo_lite.config.schema import Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.chunks import layers_by_chunk
from nemo_lite.model.factory import LayerFactory
from nemo_lite.model.layers import DecoderLayer
from nemo_lite.model.linear import WholeLinear
from nemo_lite.model.lora import add_adapters
from nemo_lite.model.readout import ScoreHead
from nemo_lite.parallel.groups import ProcessGroups
from nemo_lite.parallel.layout import Layout

_FP8_RECIPES = {"current": "tensorwise", "delayed": "delayed", "blockwise": "blockwise"}


def build_gpt(
    trained: TrainedModel,
    settings: Settings,
    runtime: Runtime,
    backend: Backend,
    groups: ProcessGroups,
    only_scores: bool,
) -> GPTModel:
    model, layout, stage = trained.architecture, groups.layout, groups.collection.pp.rank()
    recompute = settings.model.recompute
    if layout.gtp > 1 and not only_scores:
        reset_gtp()
        # A recomputed layer would prefetch a weight that is not used next, into a buffer that others share.
        gtp.update_gtp_config(calculate_per_token_loss=True, weight_prefetch=recompute == "none")
    config = _transformer_config(model, runtime, layout)
    if recomputed := settings.model.recomputed_layers(len(layout.layers_of(stage, model.depth))):
        config.recompute_granularity, config.recompute_method = "full", "block"
        config.recompute_num_layers = recomputed
    fuses_norms = runtime.fuses_norms(settings, model, layout)
    is_selective, quantizes = recompute == "selective", settings.model.quantize is not None
    factory = LayerFactory(
        backend, config, groups, fuses_norms, is_selective, quantizes, _whole_linear(runtime, layout)
    )
    layers = [
        ModuleSpec(
            DecoderLayer,
            {"layer": model.layers[i], "index": i, "factory": factory, "is_last": i == len(model.layers) - 1},
        )
        for i in layout.layers_of(stage, len(model.layers))
    ]
    gpt = GPTModel(
        config,
        TransformerBlockSubmodules(layer_specs=layers, layer_norm=backend.norm),
        vocab_size=layout.padded_vocab(model.vocab_size),
        max_sequence_length=model.context_length,
        pre_process=stage == 0,
        post_process=stage == layout.pp - 1,
        share_embeddings_and_output_weights=model.tied and trained.head_size is None,
        position_embedding_type="none",  # Our attention applies RoPE itself.
        pg_collection=groups.collection,
    )
    if gpt.pre_process:
        if config.gradient_accumulation_fusion:
            # Both uses of a tied weight add to main_grad themselves, so no dense gradient is ever made.
            gpt.embedding.word_embeddings.weight.zero_out_wgrad = False
        if model.pad_token_id is not None:
            part = groups.collection.tp.rank() if layout.sequence_parallel else 0
            gpt.embedding.register_forward_hook(
                partial(_hold_pad_row, model.pad_token_id, part), with_kwargs=True
            )
        if model.embedding_scale != 1:
            gpt.embedding.register_forward_hook(
                lambda _module, _inputs, output: output * model.embedding_scale
            )
        # A recomputed layer gets a backward pass only if its input needs one, and the embedding may be
        # frozen.
        gpt.embedding.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())
    if gpt.post_process and trained.head_size is not None:
        gpt.output_layer.weight.data = torch.empty(0)  # GTP keeps a reference to this weight.
        gpt.output_layer = ScoreHead(model.hidden_size, trained.head_size, runtime.dtype)
    add_adapters(gpt, trained, factory)
    if layout.gtp > 1:
        # Each weight prefetches the next in its chain, so two models or two chunks must not share one.
        for number, chunk in enumerate(layers_by_chunk(gpt, layout, stage)):
            chunk += [gpt.embedding] if gpt.pre_process and number == 0 else []
            chunk += [gpt.output_layer] if gpt.post_process and number == layout.vpp - 1 else []
            weights = (each for module in chunk for each in module.parameters() if gtp.is_gtp_param(each))
            gtp.register_prefetch_chain(f"model_{id(gpt)}_{number}", weights)
        gtp.tag_gtp_params_with_names(gpt)
        gtp.classify_gtp_chains(gpt)
    return gpt


def _whole_linear(runtime: Runtime, layout: Layout) -> type[WholeLinear] | None:
    if not runtime.has_whole_linears(layout):
        return None
    if runtime.scaling is None:
        return WholeLinear
    from nemo_lite.model.fp8_linear import Fp8Linear  # It imports Transformer Engine.

    return Fp8Linear


def _hold_pad_row(pad: int, part: int, _module: Any, _args: Any, inputs: Any, embedded: Tensor) -> Tensor:
    """As transformers' `padding_idx`: looking the pad token up gives its row no gradient.

    Chat models often end their turns in it. Under SP, `embedded` is this rank's `part` of the tokens.
    """
    is_pad = inputs["input_ids"].view(-1, len(embedded), 1, 1)[part] == pad
    return torch.where(is_pad, embedded.detach(), embedded)


def _transformer_config(model: Architecture, runtime: Runtime, layout: Layout) -> Any:
    """It describes the layout and the precision. The layers take their sizes from their own descriptions."""
    uses_te = runtime.backend == "te"
    options: dict[str, Any] = {}
    if runtime.scaling is not None:
        options |= {"fp8": "hybrid", "fp8_recipe": _FP8_RECIPES[runtime.scaling]}
        options |= {"fp8_amax_history_len": 64, "fp8_amax_compute_algo": "max"}
        options["disable_parameter_transpose_cache"] = layout.gtp > 1  # It would keep every gathered weight.
    return TransformerConfig(
        num_layers=len(model.layers),
        hidden_size=model.hidden_size,
        num_attention_heads=layout.tp,  # Megatron only checks that TP divides this.
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        layernorm_zero_centered_gamma=model.layers[0].has_centred_norms,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        tensor_parallel_num_weight_shards=layout.tp * layout.gtp,
        sequence_parallel=layout.sequence_parallel,
        context_parallel_size=layout.cp,
        pipeline_model_parallel_size=layout.pp,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # The default refuses variable lengths.
        batch_p2p_sync=False,
        # Gradients are then summed over ranks and never averaged: the task has divided once already.
        calculate_per_token_loss=True,
        bf16=runtime.dtype == torch.bfloat16,
        params_dtype=runtime.dtype,
        pipeline_dtype=runtime.dtype,
        transformer_impl="transformer_engine" if uses_te else "local",
        # Under GTP, Transformer Engine 2.21 would hand autograd a gradient of the gathered weight's shape.
        gradient_accumulation_fusion=runtime.has_kernels and layout.gtp == 1,
        use_cpu_initialization=runtime.device_type == "cpu",
        perform_initialization=False,
        **options,
    )
