"""What a back end supplies. Both fill the same Megatron model.

Shapes: T tokens, H hidden size, d head size, V this rank's share of the vocabulary.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from nemo_lite.backends.master import Master
from nemo_lite.batching.micro_batch import AttentionSpans
from nemo_lite.families.layers import Activation, Attention, DeltaNet
from nemo_lite.support.errors import NemoLiteError


class AdamTensors(NamedTuple):
    """Flat and equally long. The gradient is in fp32. The moments may be in bf16, and on the host."""

    master: Tensor | Master  # An fp32 weight is its own master.
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


@dataclass(frozen=True)
class AdamStep:
    number: int  # The first step is number 1.
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_divisor: float  # A divisor above 1 clips the gradient.

    @property
    def dither(self) -> int:
        """What is added to the low 16 bits of an fp32 moment before they are cut off for bf16.

        Rounding to the nearest would lose the second moment's decay of 0.1%. With this, a value rounds up in
        the right share of the steps. Multiples of the golden ratio are spread evenly, and unlike random
        numbers they are the same in every layout and after a resume.
        """
        return self.number * 40503 % 2**16


class Rows(NamedTuple):
    """The experts' rows. With `tokens`, row i is values[tokens[i]], so no token is copied for its experts."""

    values: Tensor
    tokens: Tensor | None = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.values if self.tokens is None else self.tokens).shape[0]


class HeadNorms(NamedTuple):
    """RMSNorm on each head of the queries and of the keys, before they turn."""

    query_gain: Tensor
    key_gain: Tensor
    eps: float
    is_centred: bool = False  # Whether one is added to the gains.


# A tile is some queries, and some keys of one segment. Its fields are the first query, the number of
# queries (0 in an unused tile), the segment's seat and first position, where in the segment the keys start
# and stop, and which of its queries' parts the result is.
TILE_FIELDS = 7


class PagedKeys(NamedTuple):
    """Where one pass of generation finds the cached keys of one kind of attention."""

    table: Tensor  # [seats, pages]
    tiles: Tensor  # [tiles, TILE_FIELDS]
    part_counts: Tensor  # [T]: how many tiles each query is in.
    positions: Tensor
    slots: Tensor  # [T]: where each token's own key and value go.
    page: int
    queries: int  # The most in a tile.
    parts: int  # The most that a query can have.
    shared: list[Any]  # A back end keeps here what it has worked out for all layers of the pass.


class AttentionKernel(nn.Module):
    """`forward` takes queries, keys and values, each [T, heads, d], and the spans, and gives [T, heads·d].

    A layer that has sinks passes them as well. The values, and so the result, may have another size than d.
    """

    label: ClassVar[str]
    traits: ClassVar[set[str]]  # The fields of `Scores` that it computes. It is never given any other.

    def __init__(self, attention: Attention, config: Any, groups: Any) -> None:
        super().__init__()
        self.scale, self.window, self.cp_group = attention.scale, attention.scores.window, groups.cp

    def suits(self, spans: AttentionSpans) -> bool:
        return True


class AttentionChoice(nn.Module):
    """A layer's attention kernels. It hands each micro-batch to the fastest one that suits it."""

    def __init__(
        self, attention: Attention, kinds_for: Callable[[Attention], list[Any]], config: Any, groups: Any
    ) -> None:
        super().__init__()

        def kernels(attention: Attention) -> Any:
            return nn.ModuleList(kind(attention, config, groups) for kind in kinds_for(attention))

        self.window = attention.scores.window
        # A window that holds every row of a micro-batch is full attention, which has faster kernels.
        self.full = kernels(replace(attention, scores=replace(attention.scores, window=None)))
        self.windowed = kernels(attention) if self.window else []
        self.label = ", else ".join(dict.fromkeys(kernel.label for kernel in (*self.full, *self.windowed)))

    def choose(self, spans: AttentionSpans) -> AttentionKernel:
        kernels = self.windowed if self.window and spans.longest_slot > self.window else self.full
        return next(kernel for kernel in kernels if kernel.suits(spans))


class DeltaRule(NamedTuple):
    """For each head and token: state = decay · state; state += write · key ⊗ (value - key · state).

    The result is query · state / √d. The state starts at zero in each sequence.
    """

    label: str
    # (queries, keys, values, log-decays [T, heads], writes [T, heads], sequences) -> [T, heads, d]
    # Given `states` [sequences, heads, key size, value size] as well, it starts from them and updates them.
    run: Callable[..., Tensor]


@dataclass(frozen=True)
class Backend:
    name: str

    # Layers, built as Megatron builds its own.
    column_linear: Any
    row_linear: Any
    norm_and_column_linear: Any | None
    norm: Any
    residual_norm: Any  # It opens a residual branch, and returns the normed input and the residual.
    closing_norm: Any  # It takes a branch and the residual, and adds the normed branch to the residual.
    # The kernels that can run a layer's attention, the fastest first. The last one suits every batch.
    attention_kernels: Callable[[Attention], list[type[AttentionKernel]]]
    # Products choose a kernel for each length; attention compiles one for each power of two of its sizes.
    tunes_for_each_size: bool

    # (qkv [T, all heads, d], key-value heads, cos, sin, spans, norms) -> query, key and value [T, heads, d].
    # A shared prompt's keys and values come out once for each answer.
    split_and_rotate: Callable[
        [Tensor, int, Tensor, Tensor, AttentionSpans | None, HeadNorms | None], tuple[Tensor, Tensor, Tensor]
    ]
    # The same for latent attention: (queries [T, heads, d], each head's plain key and then its value, the
    # rotary key [T, r], cos, sin, whether RoPE is interleaved, spans). RoPE turns a head's last r columns.
    join_latent_heads: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, bool, AttentionSpans | None], tuple[Tensor, Tensor, Tensor]
    ]
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]  # (heads [T, heads, d], cos, sin): RoPE alone
    glu: Callable[[Tensor, Activation], Tensor]
    glu_of_parts: Callable[[Tensor, Tensor, Activation], Tensor]  # The gate and up are two tensors.

    # Gated DeltaNet.
    # (inputs [T, heads, d], filters [heads·d, width], positions, whether heads get a length of one)
    # -> the SiLU of the causal convolution, which reads nothing from before a sequence's start
    convolve: Callable[[Tensor, Tensor, Tensor, bool], Tensor]
    delta_rule: Callable[[DeltaNet], DeltaRule]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]  # (heads, gates, gain, eps) -> norm · SiLU

    # Experts. Their N rows are sorted by expert, and `ends` [E] says where each expert's rows end. Any rows
    # after the last end are neither read nor written.
    # (both, activation, weights [T, K], each row's place among the weights, ends) -> the weighted GLU
    weighted_glu: Callable[[Tensor, Activation, Tensor, Tensor, Tensor], Tensor]
    # (both, the result's gradient, and the rest as above) -> the result, and the gradients of `both` and of
    # the weights. It may write over its first two arguments.
    weighted_glu_gradients: Callable[..., tuple[Tensor, Tensor, Tensor]]
    # (rows [N, H], places [T, K], ends) -> the sums of K rows, [T, H]
    sum_rows: Callable[[Tensor, Tensor, Tensor], Tensor]
    # (rows [N, I], matrices [E, I, O], ends, update) -> [N, O]. An update is a second such pair, whose
    # product is added. The matrices are contiguous, or their transposes are.
    grouped_product: Callable[[Rows, Tensor, Tensor, tuple[Tensor, Tensor] | None], Tensor]
    # fp32 [E, O, I] += each expert's [N, O]ᵀ [N, I], given `ends`
    add_grouped_gradient: Callable[[Tensor, Rows, Rows, Tensor], None]

    # The chunked output layer. Only the first `real` columns of the logits [T, V] are in the vocabulary.
    # (logits, real, cap) -> fp32 [2, T]: that of the capped logits, and the largest logit before the cap
    log_sum_exp: Callable[[Tensor, int, float | None], Tensor]
    # (logits, real, log_sum_exp, target columns, gradients, cap) -> the logits' gradient, maybe in place
    logit_gradients: Callable[[Tensor, int, Tensor, Tensor, Tensor, float | None], Tensor]
    add_weight_gradient: Callable[[Tensor, Tensor, Tensor], None]  # fp32 [V, H] += [T, V]ᵀ [T, H]

    # Generation.
    # (query, key, value, cache, paged, attention, sinks) -> [T, heads·d]. The keys and values join the cache.
    # Latent attention gives no value, as the first columns of its key are that.
    attend_cached: Callable[
        [Tensor, Tensor, Tensor | None, Tensor, PagedKeys, Attention, Tensor | None], Tensor
    ]
    # (queries, keys, values, log-decays, writes, states, seats): the delta rule for one token of each seat.
    delta_step: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    # (logits, floors, keys [2, T], counts, temperature) -> tokens, their log-probabilities and the rows'
    # entropies. The best of logit / temperature + Gumbel noise wins, among the logits that reach the row's
    # floor. The noise is a hash of the row's keys, its count and the token, so it is the same on any device
    # and in any batch.
    draw: Callable[[Tensor, Tensor | None, Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]

    adam: Callable[[Iterable[AdamTensors], AdamStep], None]

    def kernels_for(self, attention: Attention) -> list[type[AttentionKernel]]:
        traits = attention.scores.traits
        kernels = [kernel for kernel in self.attention_kernels(attention) if traits <= kernel.traits]
        for count, kernel in enumerate(kernels, 1):
            if kernel.suits is AttentionKernel.suits:  # It takes every batch, so no later one would ever run.
                return kernels[:count]
        raise NemoLiteError(f"The {self.name} back end has no attention kernel for {sorted(traits)}.")
