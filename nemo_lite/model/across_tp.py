"""What a linear layer that TP splits does to its inputs or its outputs."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor


def before_split_outputs(inputs: Tensor, tp: Any, sequence_parallel: bool) -> Tensor:
    """Every TP rank needs all tokens, so the backward pass sums over the ranks."""
    if sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(inputs, group=tp)
    return tensor_parallel.copy_to_tensor_model_parallel_region(inputs, group=tp)


def after_split_inputs(outputs: Tensor, tp: Any, sequence_parallel: bool) -> Tensor:
    """Sum the TP ranks' outputs. Under SP each rank keeps its own tokens' sums."""
    if sequence_parallel:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(outputs, group=tp)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(outputs, group=tp)
