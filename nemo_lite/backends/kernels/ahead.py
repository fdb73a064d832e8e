"""Compile Triton kernels side by side. One after another, they take most of a cold start."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from triton import JITFunction
from triton.runtime.autotuner import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

_MOST_THREADS = 8


@contextmanager
def compiling_only(device: torch.device) -> Iterator[None]:
    """Within this, a launch only starts the kernel's compilation, so its results are garbage."""
    launch, tune = JITFunction.run, Autotuner.run
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)

    def build(*arguments: Any, **options: Any) -> None:
        with torch.cuda.device(device):
            _ = launch(*arguments, **options | {"warmup": True}).run  # Reading this builds its launcher too.

    def enqueue(*arguments: Any, **options: Any) -> None:
        """An error is dropped here, as the real launch meets it again."""
        pool.submit(build, *map(_emptied, arguments), **{name: _emptied(x) for name, x in options.items()})

    with ThreadPoolExecutor(threads) as pool:
        JITFunction.run = enqueue
        Autotuner.run = lambda tuner, *arguments, warmup, **options: tuner.warmup(*arguments, **options)
        try:
            yield
        finally:
            JITFunction.run, Autotuner.run = launch, tune


def _emptied(argument: Any) -> Any:
    """The compiler needs only a tensor's type. The queue would otherwise hold all that the layers make."""
    if isinstance(argument, TensorDescriptor):
        return replace(argument, base=_emptied(argument.base))
    return argument.new_empty(0) if isinstance(argument, torch.Tensor) else argument
