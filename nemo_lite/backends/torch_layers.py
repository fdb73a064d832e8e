"""Plain torch layers, for any device."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, nn

from nemo_lite.backends.base import AdamStep, AdamTensors, Backend
from nemo_lite.batching.micro_batch import AttentionSpans


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, device=torch.cuda.current_device(), dtype=config.params_dtype)
        # Under SP each rank sees other tokens, and this mark has Megatron sum the gradient over TP.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class TorchAttention(nn.Module):
    def __init__(self, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.cp_group = pg_collection.cp

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attending: AttentionSpans) -> Tensor:
        if self.cp_group.size() > 1:  # backward: a reduce-scatter, as every rank's queries read these
            both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self.cp_group)
            key, value = both.index_select(0, attending.key_index).unbind(1)
        if _has_flash(query.device, query.dtype):
            longest = attending.longest_slot
            bounds = attending.query_bounds, attending.key_bounds
            flash = torch.ops.aten._flash_attention_forward
            return flash(query, key, value, *bounds, longest, longest, 0.0, True, False)[0].flatten(1)
        if attending.padded_rows and attending.key_index is None:
            rows = (x.unflatten(0, (attending.padded_rows, -1)) for x in (query, key, value))
            return _attend(*rows)
        queries, keys = zip(*attending.spans, strict=True)
        spans = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([_attend(q[None], k[None], v[None]) for q, k, v in spans])


def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[rows, length, heads, d] in, [rows · length, heads · d] out."""
    queries, keys = query.shape[1], key.shape[1]
    mask = None if queries == keys else query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    # Repeated by hand, because enable_gqa sends fp32 on a GPU to the kernel with quadratic memory.
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    context = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
    return context.transpose(1, 2).flatten(2).flatten(0, 1)


def split_and_rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, attending: AttentionSpans
) -> tuple[Tensor, Tensor, Tensor]:
    cos, sin = cos[:, None], sin[:, None]

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.flatten(1, 2).chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)

    query, key, value = qkv.split([qkv.shape[2] - 2, 1, 1], dim=2)
    query, key, value = rotate(query), rotate(key), value.squeeze(2).contiguous()
    if attending.key_places is None:
        return query, key, value
    return query, key[attending.key_index], value[attending.key_index]


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def log_sum_exp(logits: Tensor, real: int) -> Tensor:
    return logits[:, :real].float().logsumexp(-1)


def logit_gradients(logits: Tensor, real: int, total: Tensor, columns: Tensor, gradients: Tensor) -> Tensor:
    result = logits.float().sub_(total[:, None]).exp_().neg_()
    result[:, real:] = 0
    is_here = (columns >= 0) & (columns < real)
    result.scatter_add_(1, (columns * is_here)[:, None], is_here[:, None].float())
    return result.mul_(gradients[:, None]).to(logits.dtype)


def add_weight_gradient(total: Tensor, logit_grads: Tensor, hidden: Tensor) -> None:
    if hidden.dtype == total.dtype:
        total.addmm_(logit_grads.T, hidden)
    else:
        total.add_(logit_grads.T @ hidden)


def adam(shards: list[AdamTensors], step: AdamStep) -> None:
    if not shards:
        return
    weights, masters, grads, exp_avgs, exp_avg_sqs = map(list, zip(*shards, strict=True))
    torch._fused_adamw_(
        masters,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs=[],
        state_steps=[masters[0].new_full((), step.number)] * len(masters),
        lr=step.lr,
        beta1=step.betas[0],
        beta2=step.betas[1],
        weight_decay=step.weight_decay,
        eps=step.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=masters[0].new_full((), step.grad_divisor) if step.grad_divisor > 1 else None,
    )
    for weight, master in zip(weights, masters, strict=True):
        weight.copy_(master)


def torch_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    return Backend(
        name="torch",
        attention_kernel="torch FlashAttention-2" if _has_flash(device, dtype) else "torch SDPA",
        column_linear=ColumnParallelLinear,
        row_linear=RowParallelLinear,
        norm_and_column_linear=None,
        norm=RMSNorm,
        residual_norm=RMSNorm,
        core_attention=TorchAttention,
        tunes_for_each_size=False,
        split_and_rotate=split_and_rotate,
        swiglu=swiglu,
        log_sum_exp=log_sum_exp,
        logit_gradients=logit_gradients,
        add_weight_gradient=add_weight_gradient,
        adam=adam,
    )
