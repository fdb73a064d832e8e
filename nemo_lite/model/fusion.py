"""How transformers' projections lie in Megatron's fused and TP-split linear layers."""

from dataclasses import dataclass

from nemo_lite.families.architecture import Architecture


@dataclass(frozen=True)
class Band:
    """Consecutive rows of one projection."""

    projection: str
    rows: int
    first_row: int  # among the rows of it that this rank holds


@dataclass(frozen=True)
class FusedLinear:
    splits_rows: bool  # TP splits its outputs; otherwise its inputs
    bands: list[Band]  # this rank's rows, in order


def fused_linears(model: Architecture, tp: int) -> dict[str, FusedLinear]:
    """By their path in a Megatron layer."""
    key_rows, ffn_rows = model.head_dim, model.ffn_size // tp
    sizes = {"q": key_rows * model.heads // model.kv_heads, "k": key_rows, "v": key_rows}
    # Each key-value head follows the query heads that read it.
    qkv = [
        Band(f"self_attn.{name}_proj", rows, group * rows)
        for group in range(model.kv_heads // tp)
        for name, rows in sizes.items()
    ]
    return {
        "self_attention.linear_qkv": FusedLinear(True, qkv),
        "self_attention.linear_proj": FusedLinear(False, [Band("self_attn.o_proj", model.hidden_size, 0)]),
        "mlp.linear_fc1": FusedLinear(
            True, [Band(f"mlp.{name}_proj", ffn_rows, 0) for name in ("gate", "up")]
        ),
        "mlp.linear_fc2": FusedLinear(False, [Band("mlp.down_proj", model.hidden_size, 0)]),
    }
