"""Merging into bf16 weights can round a small LoRA update away. A sample of the weights predicts that."""

import math
from collections.abc import Callable
from typing import Any

import torch

from nemo_lite.families.table import TensorRow
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.support import console

MOST_LOST = 0.25  # The largest accepted rounding error, as a share of the update's norm.
_SAMPLED_WEIGHTS, _SAMPLED_ROWS = 256, 32


def share_lost(
    base: InitialWeights, adapted: list[TensorRow], update_of: Callable[[str], Any], dtype: torch.dtype
) -> float:
    """The error that `dtype` makes in the merged weights, as a share of the update's norm."""
    if dtype == torch.float32:
        return 0.0
    updates, errors = [], []
    for row in adapted[:: len(adapted) // _SAMPLED_WEIGHTS + 1]:
        box = (*[slice(None)] * (len(row.shape) - 2), slice(min(_SAMPLED_ROWS, row.shape[-2])))
        before = base.read_stored(row.name, box).float()
        after = update_of(row.name).added_to(before, box)
        updates.append(torch.dist(after, before).item())
        # The error is measured against the base as a run in `dtype` rounds it.
        errors.append(torch.dist(after.to(dtype).float() - before.to(dtype).float(), after - before).item())
    return math.hypot(*errors) / (math.hypot(*updates) or 1)


def share_of_adapter_lost(weights: InitialWeights, dtype: torch.dtype) -> float:
    if weights.adapter is None:
        return 0.0
    adapted = [update.row for update in weights.adapter.updates.values()]
    return share_lost(weights, adapted, weights.adapter.update_of, dtype)


def dtype_that_keeps(lost: float, dtype: torch.dtype, is_given: bool) -> torch.dtype:
    """`lost` is the share that `dtype` loses. A type that the user gave stays."""
    if not lost > MOST_LOST:
        return dtype
    facts = f"The adapter's update is so small that merging it in {dtype} makes an error of {lost:.0%} of it."
    if is_given:
        console.warn(f"{facts} Without --dtype the export keeps it.")
        return dtype
    console.info(f"{facts} So the merged model is float32, and should be served so.")
    return torch.float32
