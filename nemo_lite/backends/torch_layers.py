"""Plain torch layers, for any device."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from nemo_lite.backends import torch_decoding, torch_delta_net
from nemo_lite.backends.base import AdamStep, AdamTensors, AttentionKernel, Backend, HeadNorms
from nemo_lite.backends.torch_attention import LARGEST_FLASH_HEAD, FlashAttention, PlainAttention
from nemo_lite.batching.micro_batch import AttentionSpans
from nemo_lite.families.layers import SWIGLU, Activation, Attention


def rms_norm(values: Tensor, weight: Tensor, eps: float, is_centred: bool) -> Tensor:
    if not is_centred:
        return F.rms_norm(values, weight.shape, weight, eps)
    # In bf16, adding one would round most of the weight away.
    return F.rms_norm(values.float(), weight.shape, weight.float() + 1, eps).to(values.dtype)


class RMSNorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.is_centred = eps, config.layernorm_zero_centered_gamma
        values = torch.empty(hidden_size, device=torch.cuda.current_device(), dtype=config.params_dtype)
        self.weight = nn.Parameter(values)
        # Under SP each rank sees other tokens, and this mark has Megatron sum the gradient over TP.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Any:
        return rms_norm(hidden, self.weight, self.eps, self.is_centred)


class ResidualNorm(RMSNorm):
    def forward(self, hidden: Tensor) -> Any:
        return super().forward(hidden), hidden


class ClosingNorm(RMSNorm):
    def forward(self, branch: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        return residual + super().forward(branch)


def split_and_rotate(
    qkv: Tensor,
    kv_heads: int,
    cos: Tensor,
    sin: Tensor,
    spans: AttentionSpans | None,
    norms: HeadNorms | None,
) -> tuple[Tensor, Tensor, Tensor]:
    cos, sin, pairs = cos[:, None], sin[:, None], cos.shape[1]

    def rotate(heads: Tensor) -> Tensor:
        first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(qkv.dtype)

    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms is not None:
        query, key = (
            rms_norm(x.contiguous(), gain, norms.eps, norms.is_centred)
            for x, gain in ((query, norms.query_gain), (key, norms.key_gain))
        )
    return rotate(query), *_for_each_answer(rotate(key), value.contiguous(), spans)


def join_latent_heads(
    query: Tensor,
    expanded: Tensor,
    rotary_key: Tensor,
    cos: Tensor,
    sin: Tensor,
    is_interleaved: bool,
    spans: AttentionSpans | None,
) -> tuple[Tensor, Tensor, Tensor]:
    cos, sin, plain_dim = cos[:, None], sin[:, None], query.shape[2] - rotary_key.shape[1]

    def rotate(heads: Tensor) -> Tensor:
        shape, within_pair = ((-1, 2), 3) if is_interleaved else ((2, -1), 2)
        first, second = heads.unflatten(2, shape).unbind(within_pair)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], within_pair)
        return turned.flatten(2).to(heads.dtype)

    (query, rotary_query), (key, value) = (each.tensor_split([plain_dim], 2) for each in (query, expanded))
    query = torch.cat([query, rotate(rotary_query)], 2)
    key = torch.cat([key, rotate(rotary_key[:, None]).expand(-1, key.shape[1], -1)], 2)
    return query, *_for_each_answer(key, value.contiguous(), spans)


def _for_each_answer(key: Tensor, value: Tensor, spans: AttentionSpans | None) -> tuple[Tensor, Tensor]:
    if spans is None or spans.key_places is None:
        return key, value
    return key[spans.key_index], value[spans.key_index]


def glu(both: Tensor, activation: Activation) -> Tensor:
    gate, up = both.unflatten(-1, (-1, 2)).unbind(-1) if activation.is_interleaved else both.chunk(2, dim=-1)
    if activation == SWIGLU:
        return F.silu(gate) * up
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    opening = torch.sigmoid(gate * (activation.slope + activation.cubic * gate * gate))
    return gate * opening * (up + activation.up_offset)


def weighted_glu(both: Tensor, activation: Activation, weights: Tensor) -> Tensor:
    return glu(both, activation) * weights[:, None].to(both.dtype)


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    is_aligned = all(size % 8 == 0 for size in matrices.shape[1:])  # torch's kernel needs rows of 16 bytes.
    if rows.is_cuda and rows.dtype == torch.bfloat16 and is_aligned and len(rows):
        return F.grouped_mm(rows, matrices, offs=ends)
    spans = pairwise([0, *ends.tolist()])
    return torch.cat(
        [rows[start:stop] @ matrix for matrix, (start, stop) in zip(matrices, spans, strict=True)]
    )


def add_grouped_gradient(total: Tensor, grads: Tensor, rows: Tensor, ends: Tensor) -> None:
    for matrix, (start, stop) in zip(total, pairwise([0, *ends.tolist()]), strict=True):
        add_weight_gradient(matrix, grads[start:stop], rows[start:stop])


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else (logits / cap).tanh_().mul_(cap)


def log_sum_exp(logits: Tensor, real: int, cap: float | None = None) -> Tensor:
    values = logits[:, :real].float()
    total = capped(values, cap).logsumexp(-1)
    return torch.stack([total, values.amax(-1) if real else total])


def logit_gradients(
    logits: Tensor, real: int, total: Tensor, columns: Tensor, gradients: Tensor, cap: float | None = None
) -> Tensor:
    result = capped(logits.float(), cap)
    slopes = None if cap is None else 1 - (result / cap) ** 2
    result.sub_(total[:, None]).exp_().neg_()
    result[:, real:] = 0
    is_here = (columns >= 0) & (columns < real)
    result.scatter_add_(1, (columns * is_here)[:, None], is_here[:, None].float())
    return result.mul_(gradients[:, None] if slopes is None else slopes.mul_(gradients[:, None])).to(
        logits.dtype
    )


def add_weight_gradient(total: Tensor, grads: Tensor, hidden: Tensor) -> None:
    if hidden.dtype == total.dtype:
        total.addmm_(grads.T, hidden)
    elif total.is_cuda:
        torch.addmm(total, grads.T, hidden, out_dtype=total.dtype, out=total)
    else:
        total.add_(grads.T @ hidden)


def adopt_edits(weight: Tensor, master: Tensor) -> None:
    """Where a weight is not its master, rounded, a callback has edited it, and the master must follow."""
    if weight.dtype != master.dtype:
        torch.where(weight == master.to(weight.dtype), master, weight, out=master)


def adam(shards: list[AdamTensors], step: AdamStep) -> None:
    if not shards:
        return
    if shards[0].exp_avg.dtype == torch.bfloat16:
        for shard in shards:  # Only one shard's moments are in fp32 at a time.
            wide = AdamTensors(*shard[:3], shard.exp_avg.float(), shard.exp_avg_sq.float())
            adam([wide], step)
            for stored, exact in (shard.exp_avg, wide.exp_avg), (shard.exp_avg_sq, wide.exp_avg_sq):
                exact.view(torch.int32).add_(step.dither).bitwise_and_(-(2**16))
                stored.copy_(exact)
        return
    weights, masters, grads, exp_avgs, exp_avg_sqs = map(list, zip(*shards, strict=True))
    for weight, master in zip(weights, masters, strict=True):
        adopt_edits(weight, master)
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
    def attention_kernels(attention: Attention) -> list[type[AttentionKernel]]:
        has_flash = device.type == "cuda" and dtype == torch.bfloat16
        size = max(attention.head_dim, attention.value_dim)
        return [FlashAttention if has_flash and size <= LARGEST_FLASH_HEAD else PlainAttention]

    return Backend(
        name="torch",
        column_linear=ColumnParallelLinear,
        row_linear=RowParallelLinear,
        norm_and_column_linear=None,
        norm=RMSNorm,
        residual_norm=ResidualNorm,
        closing_norm=ClosingNorm,
        attention_kernels=attention_kernels,
        tunes_for_each_size=False,
        split_and_rotate=split_and_rotate,
        join_latent_heads=join_latent_heads,
        glu=glu,
        convolve=torch_delta_net.convolve,
        delta_rule=lambda _: torch_delta_net.PLAIN_DELTA_RULE,
        gated_norm=torch_delta_net.gated_norm,
        weighted_glu=weighted_glu,
        sum_rows=sum_rows,
        grouped_product=grouped_product,
        add_grouped_gradient=add_grouped_gradient,
        log_sum_exp=log_sum_exp,
        logit_gradients=logit_gradients,
        add_weight_gradient=add_weight_gradient,
        attend_cached=torch_decoding.attend_cached,
        delta_step=torch_decoding.delta_step,
        draw=torch_decoding.draw,
        adam=adam,
    )
