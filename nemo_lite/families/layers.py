"""What a layer computes, as plain numbers. The model, the kernels and the planner all read these."""

from dataclasses import dataclass, fields
from typing import Literal

# The shapes of a layer's cached tensors on one rank, each with whether it is fp32 in any precision.
CacheShapes = list[tuple[tuple[int, ...], bool]]
LATENT_NORM_EPS = 1e-6  # The norms of latent attention have this whatever the config's `rms_norm_eps` is.


@dataclass(frozen=True)
class Rope:
    # There is one frequency for each pair of rotary dimensions. The rest of a head is not rotated.
    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Scores:
    """How attention scores are computed. With every field at its default, attention is plain and causal."""

    scale: float | None = None  # None means one over the root of the head size.
    window: int | None = None  # A query sees this many keys, its own included.
    has_sinks: bool = False  # Each head has a learned score, which joins the softmax and has no value.

    @property
    def traits(self) -> set[str]:
        """The fields that are set. A kernel must declare each one, so a new field is never ignored."""
        return {field.name for field in fields(self) if getattr(self, field.name) != field.default}


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scores: Scores = Scores()
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False  # This norm has no gain.
    keys_are_values: bool = False  # One projection gives both, before their norms and RoPE.
    is_gated: bool = False  # In the projection each head's query is followed by a gate for its output.

    @property
    def scale(self) -> float:
        return self.scores.scale or self.head_dim**-0.5

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def projections(self) -> dict[str, int]:
        """The output width of each projection that reads the layer's input."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q": 2 * queries if self.is_gated else queries, "k": keys}
        return widths if self.keys_are_values else widths | {"v": keys}

    def local_kv_heads(self, tp: int) -> int:
        """With more TP ranks than key-value heads, several ranks attend to the same one."""
        return max(self.kv_heads // tp, 1)

    def cache_shapes(self, tokens: int, tp: int) -> CacheShapes:
        return [((2, self.local_kv_heads(tp), tokens, self.head_dim), False)]

    def cached_heads(self, tp: int) -> int:
        return self.local_kv_heads(tp)

    @property
    def cached_value_dim(self) -> int:
        return self.head_dim


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Each head's key and value are expanded from one narrow latent.

    RoPE turns the end of a head. In the keys, all heads share that part, and it is projected directly.
    """

    query_rank: int | None  # If this is set, the queries are expanded from a latent of their own.
    latent_dim: int
    value_head_dim: int
    is_interleaved: bool  # RoPE pairs neighbouring values, and not those of two halves.

    @property
    def value_dim(self) -> int:
        return self.value_head_dim

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def projections(self) -> dict[str, int]:
        return {"q": self.query_rank or self.heads * self.head_dim, "kv": self.latent_dim + self.rotary_dim}

    @property
    def expanded_width(self) -> int:
        """For each head, the part of its key that does not turn, and then its value."""
        return self.heads * (self.head_dim - self.rotary_dim + self.value_dim)

    def cache_shapes(self, tokens: int, tp: int) -> CacheShapes:
        """One head of keys, which every TP rank holds. Its first columns are also the values."""
        return [((1, 1, tokens, self.projections["kv"]), False)]

    def cached_heads(self, tp: int) -> int:
        return 1

    @property
    def cached_value_dim(self) -> int:
        return self.latent_dim


@dataclass(frozen=True)
class DeltaNet:
    """A Gated DeltaNet (arXiv 2412.06464): a short convolution, and then a linear-attention recurrence."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def projections(self) -> dict[str, int]:
        """z gates the output. b and a give each head's write strength and decay."""
        widths = self.qkv_widths
        return {"qkv": sum(widths), "z": widths[2], "b": self.value_heads, "a": self.value_heads}

    def cache_shapes(self, sequences: int, tp: int) -> CacheShapes:
        """The convolution's last inputs, and the recurrence's state."""
        tails = sequences, self.conv_width - 1, sum(self.qkv_widths) // tp
        return [(tails, False), ((sequences, self.value_heads // tp, self.key_dim, self.value_dim), True)]


@dataclass(frozen=True)
class Activation:
    """gate · sigmoid(slope · gate + cubic · gate³) · (up + up_offset). The defaults give SwiGLU."""

    slope: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float | None = None  # The gate is first clamped from above, and up from both sides.
    is_interleaved: bool = False  # Gate and up alternate, and do not lie in two halves.


SWIGLU = Activation()
# GELU's tanh form fits the formula, because (1 + tanh(x)) / 2 is sigmoid(2x).
GEGLU = Activation(slope=2 * 0.7978845608028654, cubic=2 * 0.7978845608028654 * 0.044715)


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation = SWIGLU

    @property
    def active_width(self) -> int:
        return self.width


@dataclass(frozen=True)
class Routing:
    """How a token's router logits become its choice of experts, and their weights."""

    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalizes: bool = True  # Whether the chosen experts' weights are made to sum to one.
    scale: float = 1.0
    has_selection_bias: bool = False  # A fixed bias changes which experts are chosen, but not their weights.
    # The experts lie in equal groups, and a token may choose only within its best groups.
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # How many experts each token goes to, which configs call top-k.
    width: int
    routing: Routing = Routing()
    shared: Mlp | None = None  # The shared expert, which every token goes through.
    shared_is_gated: bool = False
    activation: Activation = SWIGLU
    has_biases: bool = False  # Whether the router and each expert's projections have a bias.
    is_transposed: bool = False  # Each weight is [inputs, outputs].
    # In Gemma 4, the router, the routed experts and the shared expert each have a norm for their input. The
    # two kinds of expert also have one for their output, and each routed expert has a learned scale.
    has_own_norms: bool = False

    @property
    def active_width(self) -> int:
        """The width of the dense MLP that would do as much work for a token."""
        return self.chosen * self.width + (self.shared.width if self.shared else 0)


@dataclass(frozen=True)
class Layer:
    attention: Attention | DeltaNet
    mlp: Mlp | Experts
    residual_scale: float = 1.0  # Each branch is multiplied by this before it joins the residual.
    has_closing_norms: bool = False  # Each branch is normalized again before it joins the residual.
    has_centred_norms: bool = False  # A norm's gain is one plus its weight.
    has_output_scale: bool = False  # The layer's result is multiplied by a stored constant.
