"""Plain torch layers, for any device."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, nn

from nemo_lite.backends.base import AdamStep, AdamTensors, AttentionKernel, Backend, HeadNorms
from nemo_lite.batching.micro_batch import AttentionSpans

_LEAST_BLOCK = 256


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, device=torch.cuda.current_device(), dtype=config.params_dtype)
        # Under SP each rank sees other tokens, and this mark has Megatron sum the gradient over TP.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class ResidualNorm(RMSNorm):
    def forward(self, hidden: Tensor) -> Any:
        return super().forward(hidden), hidden


def gather_keys(key: Tensor, value: Tensor, spans: AttentionSpans, cp_group: Any) -> tuple[Tensor, Tensor]:
    """Under CP every rank's queries read other ranks' keys, so the backward pass is a reduce-scatter."""
    if cp_group.size() == 1:
        return key, value
    both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=cp_group)
    return both.index_select(0, spans.key_index).unbind(1)


class FlashAttention(AttentionKernel):
    label, traits = "torch FlashAttention-2", {"scale", "window"}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans) -> Tensor:
        key, value = gather_keys(key, value, spans, self.cp_group)
        sizes = spans.query_bounds, spans.key_bounds, spans.longest_slot, spans.longest_slot
        flash = torch.ops.aten._flash_attention_forward
        window = {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}
        return flash(query, key, value, *sizes, 0.0, True, False, scale=self.scale, **window)[0].flatten(1)


class PlainAttention(AttentionKernel):
    label, traits = "torch SDPA", {"scale", "window"}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spans: AttentionSpans) -> Tensor:
        key, value = gather_keys(key, value, spans, self.cp_group)
        if spans.padded_rows and spans.key_index is None:
            return self._attend(*(x.unflatten(0, (spans.padded_rows, -1)) for x in (query, key, value)))
        queries, keys = zip(*spans.lengths, strict=True)
        parts = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([self._attend(q[None], k[None], v[None]) for q, k, v in parts])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, length, heads, d] in, [rows · length, heads · d] out."""
        queries, keys = query.shape[1], key.shape[1]
        if self.window and queries > (block := max(self.window, _LEAST_BLOCK)):
            # Each block of queries gets only the keys in its windows, so no mask grows with the length
            # squared.
            stops = [*range(block, queries, block), queries]
            parts = []
            for start, stop in pairwise([0, *stops]):
                seen = slice(max(start + keys - queries - self.window + 1, 0), stop + keys - queries)
                parts.append(
                    self._attend(query[:, start:stop], key[:, seen], value[:, seen]).unflatten(
                        0, (len(query), -1)
                    )
                )
            return torch.cat(parts, 1).flatten(0, 1)
        mask = None
        if queries != keys or self.window:
            mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            mask = mask.triu(keys - queries - self.window + 1) if self.window else mask
        # The heads are repeated by hand, because enable_gqa sends fp32 on a GPU to a quadratic kernel.
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        context = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=self.scale
        )
        return context.transpose(1, 2).flatten(2).flatten(0, 1)


def split_and_rotate(
    qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, spans: AttentionSpans, norms: HeadNorms | None
) -> tuple[Tensor, Tensor, Tensor]:
    cos, sin, pairs = cos[:, None], sin[:, None], cos.shape[1]

    def rotate(heads: Tensor) -> Tensor:
        first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(qkv.dtype)

    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms is not None:
        query, key = (
            F.rms_norm(x.contiguous(), gain.shape, gain, norms.eps)
            for x, gain in ((query, norms.query_gain), (key, norms.key_gain))
        )
    query, key, value = rotate(query), rotate(key), value.contiguous()
    if spans.key_places is None:
        return query, key, value
    return query, key[spans.key_index], value[spans.key_index]


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def weighted_swiglu(gate_and_up: Tensor, weights: Tensor) -> Tensor:
    return swiglu(gate_and_up) * weights[:, None].to(gate_and_up.dtype)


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
    has_flash = device.type == "cuda" and dtype == torch.bfloat16
    return Backend(
        name="torch",
        column_linear=ColumnParallelLinear,
        row_linear=RowParallelLinear,
        norm_and_column_linear=None,
        norm=RMSNorm,
        residual_norm=ResidualNorm,
        attention_kernels=lambda _: [FlashAttention if has_flash else PlainAttention],
        tunes_for_each_size=False,
        split_and_rotate=split_and_rotate,
        swiglu=swiglu,
        weighted_swiglu=weighted_swiglu,
        sum_rows=sum_rows,
        grouped_product=grouped_product,
        add_grouped_gradient=add_grouped_gradient,
        log_sum_exp=log_sum_exp,
        logit_gradients=logit_gradients,
        add_weight_gradient=add_weight_gradient,
        adam=adam,
    )
