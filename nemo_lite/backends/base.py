"""What a back end supplies. Both fill the same Megatron model.

Shapes: T tokens, H hidden size, G key-value heads, d head size, V this rank's share of the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from nemo_lite.batching.micro_batch import AttentionSpans


class AdamTensors(NamedTuple):
    """Flat, equally long, and in fp32 but for the weight."""

    weight: Tensor  # what the model computes with; in an fp32 run, the master's own memory
    master: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


@dataclass(frozen=True)
class AdamStep:
    number: int  # from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_divisor: float  # above 1, it clips


@dataclass(frozen=True)
class Backend:
    name: str
    attention_kernel: str

    # Layers, built as Megatron builds its own.
    column_linear: Any
    row_linear: Any
    norm_and_column_linear: Any | None
    norm: Any
    residual_norm: Any  # before a layer's attention or MLP, unless it is fused into the linear there
    core_attention: Any  # forward(query, key, value, AttentionSpans) -> [T, heads·d]
    # Products choose a kernel for each length; attention compiles one for each power of two of its sizes.
    tunes_for_each_size: bool

    # (qkv [T, G, heads per group + 2, d], cos and sin [T, d/2]) -> query, key and value, each [T, heads, d]
    # A shared prompt's keys and values come out once for each answer.
    split_and_rotate: Callable[[Tensor, Tensor, Tensor, AttentionSpans], tuple[Tensor, Tensor, Tensor]]
    swiglu: Callable[[Tensor], Tensor]

    # The chunked output layer. Only the first `real` columns of the logits [T, V] are in the vocabulary.
    log_sum_exp: Callable[[Tensor, int], Tensor]  # (logits, real) -> fp32 [T]
    # (logits, real, log_sum_exp, target columns, gradients) -> gradient · (one-hot - softmax), maybe in place
    logit_gradients: Callable[[Tensor, int, Tensor, Tensor, Tensor], Tensor]
    add_weight_gradient: Callable[[Tensor, Tensor, Tensor], None]  # fp32 [V, H] += [T, V]ᵀ [T, H]

    adam: Callable[[list[AdamTensors], AdamStep], None]
