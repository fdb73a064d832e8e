"""Which layouts can split a model's layers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nemo_lite.families.layers import Attention, DeltaNet, Experts, LatentAttention, Layer, Mlp
from nemo_lite.families.table import INPUTS, TensorRow
from nemo_lite.parallel.layout import Layout, divisors
from nemo_lite.support.errors import NemoLiteError


def check_layout(layers: Sequence[Layer], layout: Layout) -> None:
    parts = list(dict.fromkeys(part for layer in layers for part in (layer.attention, layer.mlp)))
    _check_tp(parts, layout.tp)
    for net in (part for part in parts if isinstance(part, DeltaNet)):
        if net.key_heads % (layout.tp * layout.cp):
            raise NemoLiteError(
                f"In a Gated DeltaNet, CP splits the heads as TP does. So parallel.tp x parallel.cp, here "
                f"{layout.tp * layout.cp}, must divide its {net.key_heads} key heads. With this TP, "
                f"parallel.cp may be {divisors(net.key_heads // layout.tp)}."
            )
    if layout.pp > len(layers):
        raise NemoLiteError(
            f"parallel.pp={layout.pp} is more than the model's {len(layers)} layers. It may be 1 to "
            f"{len(layers)}."
        )
    if layout.pp * layout.vpp > len(layers):
        raise NemoLiteError(
            f"parallel.pp x vpp = {layout.pp} x {layout.vpp} chunks are more than the model's {len(layers)} "
            f"layers. With this PP, parallel.vpp may be at most {len(layers) // layout.pp}."
        )
    experts = next((part for part in parts if isinstance(part, Experts)), None)
    if experts is not None:
        _check_experts(experts, layout)
    elif layout.ep * layout.expert_tp > 1:
        key = "ep" if layout.ep > 1 else "expert_tp"
        raise NemoLiteError(f"parallel.{key} splits experts, and this model has none. Leave it at 1.")


def _check_tp(parts: list[Attention | DeltaNet | Mlp | Experts], tp: int) -> None:
    sizes: dict[str, int] = {}
    kv_heads: dict[int, int] = {}  # For each number of key-value heads, the width of their projection.
    for part in parts:
        if isinstance(part, Attention):
            sizes[f"{part.heads} heads"] = part.heads
            if isinstance(part, LatentAttention):
                sizes |= {f"{name} projection of {width}": width for name, width in part.projections.items()}
            else:
                kv_heads[part.kv_heads] = part.projections["k"]
        elif isinstance(part, DeltaNet):
            sizes[f"{part.key_heads} Gated DeltaNet key heads"] = part.key_heads
        elif mlp := part if isinstance(part, Mlp) else part.shared:
            sizes[f"MLP width {mlp.width}"] = mlp.width
    common = math.gcd(*sizes.values(), *kv_heads.values())
    fitting = [
        degree
        for degree in range(1, common + 1)
        if common % degree == 0 and all(max(heads, degree) % min(heads, degree) == 0 for heads in kv_heads)
    ]
    if tp not in fitting:
        counts = " and ".join(map(str, kv_heads))
        grouped = f", and be a divisor or a multiple of its {counts} key-value heads" if kv_heads else ""
        raise NemoLiteError(
            f"parallel.tp={tp} must divide the model's {' and '.join(sizes)}{grouped}. It may be "
            f"{', '.join(map(str, fitting))}."
        )


def _check_experts(experts: Experts, layout: Layout) -> None:
    if layout.tp > 1 and not layout.sequence_parallel:
        raise NemoLiteError(
            "A model with experts needs sequence parallelism under TP, so that each token is routed by one "
            "rank. Set parallel.sequence_parallel=true."
        )
    for key, degree, other, size, what in (
        ("ep", layout.ep, layout.expert_tp, experts.count, f"{experts.count} experts"),
        ("expert_tp", layout.expert_tp, layout.ep, experts.width, f"expert width {experts.width}"),
    ):
        if size % degree:
            fitting = divisors(math.gcd(size, layout.stage_size // other))
            raise NemoLiteError(
                f"parallel.{key}={degree} must divide the model's {what}. Here it may be {fitting}."
            )


def check_blocks(rows: Iterable[TensorRow], layout: Layout, block: int) -> None:
    """Quantized values are the same in every layout only if no rank holds part of a block."""
    for row in (row for row in rows if row.is_projection):
        inputs, key = row.shape[row.dimension(INPUTS)], "tp" if row.expert is None else "expert_tp"
        if inputs % block:
            raise NemoLiteError(
                f"model.quantize needs inputs in whole blocks of {block}, and {row.name} has {inputs}."
            )
        if row.split == row.dimension(INPUTS) and inputs // block % getattr(layout, key):
            raise NemoLiteError(
                f"parallel.{key}={getattr(layout, key)} would split a quantized block of {row.name}. "
                f"For that weight it may be {divisors(inputs // block)}."
            )


def check_fp8_widths(rows: Iterable[TensorRow], layout: Layout) -> None:
    """FP8 products take only matrices whose sides are multiples of 16."""
    fused = defaultdict(list)
    for row in (row for row in rows if row.is_dense_linear):
        fused[row.layer, row.parameter].append(row)
    for first, *others in fused.values():
        shape = [sum(row.shape[0] for row in (first, *others)), first.shape[1]]
        if first.split is not None:
            shape[first.split] //= layout.tp
        if shape[0] % 16 or shape[1] % 16:
            raise NemoLiteError(
                "precision=fp8 needs weights whose sides are multiples of 16. With "
                f"parallel.tp={layout.tp}, the one that holds {first.name} is {shape[0]} x {shape[1]}. "
                f"Set precision=bf16{', or a lower parallel.tp' if layout.tp > 1 else ''}."
            )
