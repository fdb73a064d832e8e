"""What a layer computes, as plain numbers. The model, the kernels and the planner all read these."""

from dataclasses import dataclass, fields
from typing import Literal


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[
        float, ...
    ]  # One for each pair of values that turns. The rest of a head stays as it is.
    scale: float = 1.0


@dataclass(frozen=True)
class Scores:
    """How queries meet keys. With every field at its default, this is plain causal attention."""

    scale: float | None = None  # None means one over the root of the head size.
    window: int | None = None  # A query sees this many keys, its own included.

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
    qk_norm: bool = False

    @property
    def scale(self) -> float:
        return self.scores.scale or self.head_dim**-0.5


@dataclass(frozen=True)
class Mlp:
    width: int

    @property
    def active_width(self) -> int:
        return self.width


@dataclass(frozen=True)
class Routing:
    """How a token's router logits become its choice of experts, and their weights."""

    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalizes: bool = True  # Whether the chosen experts' weights are made to sum to one.
    scale: float = 1.0
    has_selection_bias: bool = False  # A fixed bias that sways the choice, but not the weights.
    # The experts lie in equal groups, and a token may choose only within its best groups.
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # By each token.
    width: int
    routing: Routing = Routing()
    shared: Mlp | None = None  # Every token goes through this one too.
    shared_is_gated: bool = False

    @property
    def active_width(self) -> int:
        """The width of the dense MLP that would do as much work for a token."""
        return self.chosen * self.width + (self.shared.width if self.shared else 0)


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: Mlp | Experts
    residual_scale: float = 1.0  # Each branch is multiplied by this before it joins the residual.
