"""Fit a kernel's tiles to the card."""

from functools import cache
from typing import Any

import triton


@cache
def _card() -> dict[str, int]:
    """All of a run's GPUs are taken to be alike."""
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return properties | {"capability": driver.get_current_target().arch}


def multiprocessors() -> int:
    return _card()["multiprocessor_count"]


def has_copy_engine() -> bool:
    """Whether the card has the Tensor Memory Accelerator, which came with Hopper."""
    return _card()["capability"] >= 90


def fitted(tiles: dict[str, Any], fixed_bytes: int, bytes_per_step: int) -> dict[str, Any]:
    """Tiles are tuned on an H100. With less shared memory, fewer and shorter steps are loaded ahead."""
    stages, step = tiles["num_stages"], tiles["STEP"]
    while fixed_bytes + stages * step * bytes_per_step > _card()["max_shared_mem"] and step > 16:
        stages, step = (stages - 1, step) if stages > 2 else (stages, step // 2)
    return tiles | {"num_stages": stages, "STEP": step}
