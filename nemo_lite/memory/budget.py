"""The default micro-batch on a GPU is as large as pays and safely fits. It never changes the result."""

from collections.abc import Callable
from dataclasses import replace

from nemo_lite.backends.runtime import MOST_TOKENS, Runtime
from nemo_lite.batching.packing import Packing
from nemo_lite.config.schema import Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.memory.activations import NotEstimated
from nemo_lite.memory.peak import Peak
from nemo_lite.support.numbers import round_up

# Below this a GPU idles, so a run that does not fit needs another remedy.
LEAST_TOKENS = 2048
# The rest of a GPU is left to what is no tensor: the CUDA context, NCCL's buffers and the allocator's gaps.
TENSOR_SHARE = 0.9
# The estimate of what a step adds to the weights and their state may be too low by this share.
_MARGIN = 0.06


def chooses_budget(settings: Settings, runtime: Runtime) -> bool:
    return runtime.device_type == "cuda" and not (
        settings.data.micro_batch_tokens or settings.data.micro_batch_size
    )


def smaller(budget: int) -> int:
    return max(min(round_up(budget * 3 // 4, 1024), budget - 1024), LEAST_TOKENS)


def with_planned_budget(
    packing: Packing,
    model: Architecture,
    runtime: Runtime,
    gpu_bytes: float,
    peak_of: Callable[[Packing], Peak],
) -> Packing:
    """`peak_of` estimates the run under a packing. Where it cannot, the fixed default stays."""
    trial = replace(packing, token_budget=runtime.saturating_tokens(model, packing.layout))
    try:
        while trial.token_budget > LEAST_TOKENS and not _fits(peak_of(trial), gpu_bytes):
            trial = replace(trial, token_budget=smaller(trial.token_budget))
    except NotEstimated:
        return packing
    return trial


def _fits(peak: Peak, gpu_bytes: float) -> bool:
    return peak.total + _MARGIN * (peak.total - peak.resting) <= TENSOR_SHARE * gpu_bytes


def measured_budget(tokens: int, resting: int, peak: int, gpu_bytes: float) -> int:
    """From the bytes that were held between steps and during a trial of `tokens` tokens."""
    fitting = tokens * (TENSOR_SHARE * gpu_bytes - resting) / ((peak - resting) * (1 + _MARGIN))
    return min(int(fitting) // 1024 * 1024, MOST_TOKENS)
