"""The delta rule on flash-linear-attention's kernels."""

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from nemo_lite.backends.base import DeltaRule
from nemo_lite.backends.torch_delta_net import PLAIN_DELTA_RULE
from nemo_lite.batching.sequences import CHUNK, WholeSequences
from nemo_lite.families.layers import DeltaNet
from nemo_lite.support import console

# On Hopper, Triton 3.4 to 3.7.0 compiles one backward kernel wrongly for heads of 64, so the library refuses
# every size there. Heads of this size, which are Qwen3.5's, are tested against the plain rule.
_SOUND_HEAD_SIZE = 128


def _kernels() -> Any:
    return import_module("fla.ops.common.chunk_o")


def library_refuses() -> bool:
    kernels = _kernels()
    return kernels.IS_NVIDIA_HOPPER and kernels.TRITON_ABOVE_3_4_0 and not kernels.TRITON_ABOVE_3_7_1


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    writes: Tensor,
    sequences: WholeSequences,
    states: Tensor | None = None,
) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    inputs = (each[None] for each in (query, key, value, log_decays, writes))
    result, last_states = chunk_gated_delta_rule(
        *inputs,
        cu_seqlens=sequences.bounds,
        chunk_indices=sequences.chunks,
        chunk_size=CHUNK,
        initial_state=states,
        output_final_state=states is not None,
    )
    if states is not None:
        states.copy_(last_states)
    if result.grad_fn is not None and library_refuses():
        # The refusal is lifted for this one backward step, and so goes on guarding other callers.
        result.grad_fn.register_prehook(lambda _: setattr(_kernels(), "TRITON_ABOVE_3_7_1", True))
        result.grad_fn.register_hook(lambda *_: setattr(_kernels(), "TRITON_ABOVE_3_7_1", False))
    return result.squeeze(0)


@cache
def fastest_delta_rule(net: DeltaNet) -> DeltaRule:
    if library_refuses() and not net.key_dim == net.value_dim == _SOUND_HEAD_SIZE:
        console.warn(
            "This Triton compiles flash-linear-attention wrongly for these heads, so Gated DeltaNet runs in "
            "plain torch, which is several times slower. Triton 3.7.1 mends it."
        )
        return PLAIN_DELTA_RULE
    return DeltaRule("Gated DeltaNet on flash-linear-attention", _run)
