"""The delta rule on flash-linear-attention's kernels."""

from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from torch import Tensor
from triton.runtime.autotuner import Autotuner

from nemo_lite.backends.base import DeltaRule
from nemo_lite.backends.torch_delta_net import PLAIN_DELTA_RULE
from nemo_lite.batching.sequences import CHUNK, WholeSequences
from nemo_lite.families.layers import DeltaNet
from nemo_lite.support import console

# On Hopper, Triton 3.4 to 3.7.0 compiles one backward kernel wrongly for heads of 64, so the library refuses
# every size there. Heads of this size, which are Qwen3.5's, are tested against the plain rule.
_SOUND_HEAD_SIZE = 128

# The library would compile and time about 90 settings before the first step. These win on Hopper with heads
# of that size: by module and kernel, the tiles, the warps and the stages.
FASTEST = {
    "common.chunk_delta_h:chunk_gated_delta_rule_fwd_kernel_h_blockdim64": ({"BV": 64}, 4, 2),
    "common.chunk_delta_h:chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": ({"BV": 32}, 4, 2),
    "common.chunk_o:chunk_fwd_kernel_o": ({"BK": 64, "BV": 64}, 4, 3),
    "common.chunk_o:chunk_bwd_kernel_dv_local": ({}, 2, 2),
    "gated_delta_rule.chunk_fwd_intra:chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": ({"BK": 32}, 1, 2),
    "gated_delta_rule.chunk_fwd_intra:chunk_gated_delta_rule_fwd_kernel_inter_solve": (
        {"BK": 64, "BV": 64},
        2,
        3,
    ),
    "gated_delta_rule.chunk_fwd_wy:chunk_gated_delta_rule_fwd_kernel_wy": ({}, 4, 3),
    "gated_delta_rule.chunk_bwd_wy:chunk_gated_delta_rule_bwd_kernel_wy_dqkg": ({"BK": 64, "BV": 128}, 4, 2),
}


@cache
def _kernels() -> Any:
    kernels = import_module("fla.ops.common.chunk_o")
    for name, setting in FASTEST.items() if kernels.IS_NVIDIA_HOPPER else ():
        tuner = tuner_of(name)
        tuner.early_config_prune = partial(_candidates, setting, tuner.early_config_prune)
    return kernels


def tuner_of(name: str) -> Any:
    kernel = resolve_name(f"fla.ops.{name}")
    return kernel if isinstance(kernel, Autotuner) else kernel.fn


def _candidates(
    fastest: Any, prune: Any, configs: list[Any], arguments: dict[str, Any], **options: Any
) -> Any:
    allowed = prune(configs, arguments, **options) if prune else configs
    if (arguments | options)["K"] != _SOUND_HEAD_SIZE:
        return allowed
    return [each for each in allowed if (each.kwargs, each.num_warps, each.num_stages) == fastest] or allowed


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
