"""What a layer computes, as plain numbers. The model, the kernels and the planner all read these."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # One for each pair of a head's values that turns.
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


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: Mlp
