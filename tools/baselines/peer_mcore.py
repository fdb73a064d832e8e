"""Baseline: a bare Megatron-Core + Transformer Engine loop with its stock fusions on.

peer_mcore.py sft|dpo bf16|fp8 [TOKENS_PER_MICRO_BATCH [SHAPE]]

Rows are packed and already on the GPU. DPO packs both answers in full and runs a
reference pass, which is how Megatron-SWIFT lays them out.
"""

import os
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig

from nemo_lite.bench import workload

task, precision = sys.argv[1:3]
budget = int(sys.argv[3]) if len(sys.argv) > 3 else 16384
shape_name = sys.argv[4] if len(sys.argv) > 4 else "1b"
shape = workload.SHAPES[shape_name]
experts, qk_norm = shape.get("num_experts"), shape["model_type"] != "llama"
family_options = {"kv_channels": shape.get("head_dim"), "qk_layernorm": qk_norm}
if experts:
    os.environ.setdefault("NVTE_USE_CUTLASS_GROUPED_GEMM", "1")  # It doubles the experts' rate on Hopper.
    family_options |= {
        "num_moe_experts": experts,
        "moe_router_topk": shape["num_experts_per_tok"],
        "moe_ffn_hidden_size": shape["moe_intermediate_size"],
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": True,
        "moe_permute_fusion": True,
        "moe_router_fusion": True,
        "moe_router_padding_for_quantization": precision == "fp8",
    }

torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
tensor_parallel.model_parallel_cuda_manual_seed(0)
tensor_parallel.layers._grad_accum_fusion_available = True  # only the output layer needs Apex
config = TransformerConfig(
    num_layers=shape["num_hidden_layers"],
    hidden_size=shape["hidden_size"],
    ffn_hidden_size=shape["intermediate_size"],
    num_attention_heads=shape["num_attention_heads"],
    num_query_groups=shape["num_key_value_heads"],
    normalization="RMSNorm",
    gated_linear_unit=True,
    activation_func=F.silu,
    add_bias_linear=False,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    bf16=True,
    params_dtype=torch.bfloat16,
    bias_activation_fusion=True,
    apply_rope_fusion=True,
    gradient_accumulation_fusion=True,
    cross_entropy_loss_fusion=True,
    **family_options,
    **({"fp8": "hybrid", "fp8_recipe": "tensorwise"} if precision == "fp8" else {}),
)


def build() -> GPTModel:
    gpt = GPTModel(
        config,
        get_gpt_layer_with_transformer_engine_spec(experts, experts is not None, qk_layernorm=qk_norm),
        shape["vocab_size"],
        workload.MAX_LENGTH,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=shape["tie_word_embeddings"],
    )
    gpt.output_layer.gradient_accumulation_fusion = False
    return gpt.cuda().bfloat16()


def micro_batches(rows: list[workload.Row]) -> list[tuple]:
    packs: list[list[workload.Row]] = []
    for row in sorted(rows, key=lambda row: -workload.useful_tokens(row, task)):
        fits = (p for p in packs if sum(workload.useful_tokens(r, task) for r in [*p, row]) <= budget - 16)
        pack = next(fits, None)
        packs.append([row]) if pack is None else pack.append(row)
    return [tensors([(r["prompt"], r[a]) for r in pack for a in workload.answers(task)]) for pack in packs]


def tensors(sequences: list[tuple[list[int], list[int]]]) -> tuple:
    sequences.append(([1] * (16 - sum(len(p) + len(a) for p, a in sequences) % 16), []))
    ids = torch.tensor([[token for p, a in sequences for token in p + a]]) % shape["vocab_size"]
    mask = torch.tensor([[m for p, a in sequences for m in [0.0] * len(p) + [1.0] * len(a)]])
    bounds = torch.tensor([0] + [len(p) + len(a) for p, a in sequences]).cumsum(0).int().cuda()
    packed = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        max_seqlen_q=workload.MAX_LENGTH,
        max_seqlen_kv=workload.MAX_LENGTH,
    )
    return ids.cuda(), mask.roll(-1, 1).cuda(), packed


def loss(ids: torch.Tensor, mask: torch.Tensor, packed: PackedSeqParams) -> torch.Tensor:
    def nll(network: torch.nn.Module) -> torch.Tensor:
        return network(ids, None, None, labels=ids.roll(-1, 1), packed_seq_params=packed) * mask

    if task == "sft":
        return nll(model).sum() / budget
    with torch.no_grad():
        reference_nll = nll(reference)
    running = F.pad((reference_nll - nll(model))[0].cumsum(0), (1, 0))
    log_ratio = running[packed.cu_seqlens_q[:-1]].diff()
    return -F.logsigmoid(0.1 * (log_ratio[0::2] - log_ratio[1::2])).mean()


ddp = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
model = distributed.DistributedDataParallel(config, ddp, build())
reference: Any = build().eval() if task == "dpo" else None
optimizer = get_megatron_optimizer(
    OptimizerConfig(lr=1e-5, bf16=True, params_dtype=torch.bfloat16, clip_grad=1.0),
    [model],
    use_gloo_process_groups=False,
)

step_ends = []
for step in [micro_batches(rows) for rows in workload.steps(task)]:
    model.zero_grad_buffer()
    optimizer.zero_grad()
    for micro_batch in step:
        loss(*micro_batch).backward()
    distributed.finalize_model_grads([model])
    optimizer.step()
    torch.cuda.synchronize()
    step_ends.append(time.perf_counter())
workload.report(
    f"megatron {task} {precision} {shape_name}", task, step_ends, torch.cuda.max_memory_allocated()
)
