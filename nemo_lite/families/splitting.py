"""Which layouts can split a model's layers."""

import math
from collections.abc import Iterable, Sequence

from nemo_lite.families.layers import Experts, Layer, Mlp
from nemo_lite.families.table import INPUTS, OUTPUTS, TensorRow
from nemo_lite.parallel.layout import Layout, divisors
from nemo_lite.support.errors import NemoLiteError


def check_layout(layers: Sequence[Layer], layout: Layout) -> None:
    mlps = {layer.mlp for layer in layers}
    dense = (mlp if isinstance(mlp, Mlp) else mlp.shared for mlp in mlps)
    sizes = {f"{layer.attention.heads} heads": layer.attention.heads for layer in layers}
    sizes |= {f"{layer.attention.kv_heads} key-value heads": layer.attention.kv_heads for layer in layers}
    sizes |= {f"MLP width {mlp.width}": mlp.width for mlp in dense if mlp}
    if (splittable := math.gcd(*sizes.values())) % layout.tp:
        raise NemoLiteError(
            f"parallel.tp={layout.tp} must divide the model's {' and '.join(sizes)}. It may be "
            f"{divisors(splittable)}."
        )
    if layout.pp > len(layers):
        raise NemoLiteError(
            f"parallel.pp={layout.pp} is more than the model's {len(layers)} layers. It may be 1 to "
            f"{len(layers)}."
        )
    experts = next((mlp for mlp in mlps if isinstance(mlp, Experts)), None)
    if experts is not None:
        _check_experts(experts, layout)
    elif layout.ep * layout.expert_tp > 1:
        key = "ep" if layout.ep > 1 else "expert_tp"
        raise NemoLiteError(f"parallel.{key} splits experts, and this model has none. Leave it at 1.")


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
        inputs = row.shape[OUTPUTS if row.is_transposed else INPUTS]
        key = "tp" if row.expert is None else "expert_tp"
        if inputs % block:
            raise NemoLiteError(
                f"model.quantize needs inputs in whole blocks of {block}, and {row.name} has {inputs}."
            )
        if row.split == INPUTS and inputs // block % getattr(layout, key):
            raise NemoLiteError(
                f"parallel.{key}={getattr(layout, key)} would split a quantized block of {row.name}. "
                f"For that weight it may be {divisors(inputs // block)}."
            )
