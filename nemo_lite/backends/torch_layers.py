"""Plain torch layers, for any device."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from nemo_lite.backends import torch_decoding, torch_delta_net
from nemo_lite.backends.base import AdamStep, AdamTensors, AttentionKernel, Backend, HeadNorms, Rows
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


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin, pairs = cos[:, None], sin[:, None], cos.shape[1]
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(heads.dtype)


def split_and_rotate(
    qkv: Tensor,
    kv_heads: int,
    cos: Tensor,
    sin: Tensor,
    spans: AttentionSpans | None,
    norms: HeadNorms | None,
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms is not None:
        query, key = (
            rms_norm(x.contiguous(), gain, norms.eps, norms.is_centred)
            for x, gain in ((query, norms.query_gain), (key, norms.key_gain))
        )
    return rotate(query, cos, sin), *_for_each_answer(rotate(key, cos, sin), value.contiguous(), spans)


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

    def turn(heads: Tensor) -> Tensor:
        shape, within_pair = ((-1, 2), 3) if is_interleaved else ((2, -1), 2)
        first, second = heads.unflatten(2, shape).unbind(within_pair)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], within_pair)
        return turned.flatten(2).to(heads.dtype)

    (query, rotary_query), (key, value) = (each.tensor_split([plain_dim], 2) for each in (query, expanded))
    query = torch.cat([query, turn(rotary_query)], 2)
    key = torch.cat([key, turn(rotary_key[:, None]).expand(-1, key.shape[1], -1)], 2)
    return query, *_for_each_answer(key, value.contiguous(), spans)


def _for_each_answer(key: Tensor, value: Tensor, spans: AttentionSpans | None) -> tuple[Tensor, Tensor]:
    if spans is None or spans.key_places is None:
        return key, value
    return key[spans.key_index], value[spans.key_index]


def glu(both: Tensor, activation: Activation) -> Tensor:
    gate, up = both.unflatten(-1, (-1, 2)).unbind(-1) if activation.is_interleaved else both.chunk(2, dim=-1)
    return glu_of_parts(gate, up, activation)


def glu_of_parts(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == SWIGLU:
        return F.silu(gate) * up
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    opening = torch.sigmoid(gate * (activation.slope + activation.cubic * gate * gate))
    return gate * opening * (up + activation.up_offset)


def weighted_glu(
    both: Tensor, activation: Activation, weights: Tensor, places: Tensor, _ends: Tensor
) -> Tensor:
    return glu(both, activation) * weights.view(-1, 1)[places].to(both.dtype)


@torch.enable_grad()
def weighted_glu_gradients(
    both: Tensor, grad: Tensor, activation: Activation, weights: Tensor, places: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    both, weights = (each.detach().requires_grad_() for each in (both, weights))
    result = weighted_glu(both, activation, weights, places, ends)
    for_both, for_weights = torch.autograd.grad(result, (both, weights), grad)
    return result.detach(), for_both, for_weights


def sum_rows(rows: Tensor, places: Tensor, ends: Tensor) -> Tensor:
    is_used = places < ends[-1]
    return rows[places * is_used].masked_fill_(~is_used[..., None], 0).sum(1)


def _by_expert(rows: Rows, ends: Tensor) -> Iterator[Tensor]:
    for start, stop in pairwise([0, *ends.tolist()]):
        yield rows.values[start:stop] if rows.tokens is None else rows.values[rows.tokens[start:stop]]


def grouped_product(
    rows: Rows, matrices: Tensor, ends: Tensor, update: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    parts = [part @ matrices[expert] for expert, part in enumerate(_by_expert(rows, ends)) if len(part)]
    results = torch.cat([*parts, matrices.new_zeros(rows.count - sum(map(len, parts)), matrices.shape[2])])
    return results if update is None else results.add_(grouped_product(Rows(update[0]), update[1], ends))


def add_grouped_gradient(total: Tensor, grads: Rows, rows: Rows, ends: Tensor) -> None:
    for each in zip(total, _by_expert(grads, ends), _by_expert(rows, ends), strict=True):
        add_weight_gradient(*each)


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


def adam(shards: Iterable[AdamTensors], step: AdamStep) -> None:
    for stored_master, grad, *stored_moments in shards:  # Only one shard is widened at a time.
        master, *moments = (each.to(grad.device, torch.float32) for each in (stored_master, *stored_moments))
        torch._fused_adamw_(
            [master],
            [grad],
            moments[:1],
            moments[1:],
            max_exp_avg_sqs=[],
            state_steps=[grad.new_full((), step.number)],
            lr=step.lr,
            beta1=step.betas[0],
            beta2=step.betas[1],
            weight_decay=step.weight_decay,
            eps=step.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=grad.new_full((), step.grad_divisor) if step.grad_divisor > 1 else None,
        )
        stored_master.copy_(master)
        for stored, exact in zip(stored_moments, moments, strict=True):
            if stored.dtype == torch.bfloat16:
                exact.view(torch.int32).add_(step.dither).bitwise_and_(-(2**16))
            stored.copy_(exact)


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
        rotate=rotate,
        glu=glu,
        glu_of_parts=glu_of_parts,
        convolve=torch_delta_net.convolve,
        delta_rule=lambda _: torch_delta_net.PLAIN_DELTA_RULE,
        gated_norm=torch_delta_net.gated_norm,
        weighted_glu=weighted_glu,
        weighted_glu_gradients=weighted_glu_gradients,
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
