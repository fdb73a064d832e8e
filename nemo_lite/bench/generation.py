"""`bench generate`: generated tokens a second, with the prompts' passes and the log-probabilities."""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

import nemo_lite
from nemo_lite.bench.cases import CASES
from nemo_lite.bench.workload import GENERATION
from nemo_lite.config.schema import GenerateSettings
from nemo_lite.generation.requests import Decoding, Request, all_replies

_KERNELS_SHOWN = 14


class _Measured(Exception):
    """Ends the run before it trains."""


class _Clock(lightning.Callback):
    def __init__(self, case: str, arguments: argparse.Namespace) -> None:
        self._case, self._arguments = case, arguments

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        from nemo_lite.generation.live import live_generator

        size = module.prepared.architecture.vocab_size
        with live_generator(module.engine) as generator:

            def timed(call: list[tuple[list[int], int]]) -> tuple[int, float]:
                """No token ends a reply, so each has the length that the workload gives it."""
                requests = [
                    Request([token % size for token in prompt], length, (number,))
                    for number, (prompt, length) in enumerate(call)
                ]
                started = time.perf_counter()
                replies = all_replies(generator, requests, Decoding(GenerateSettings(temperature=1)))
                return sum(len(each.log_probs) for each in replies), time.perf_counter() - started

            for name in self._arguments.work:
                calls = GENERATION[name]()[: 1 + self._arguments.calls]
                tokens, seconds = np.array([timed(call) for call in calls]).T
                print(
                    f"RESULT nemo_lite {name} {self._case}: median {np.median((tokens / seconds)[1:]):.0f} "
                    f"tokens/s, seconds {' '.join(f'{each:.2f}' for each in seconds)} (the first warms up)",
                    flush=True,
                )
                if self._arguments.profile:
                    with torch.profiler.profile(
                        activities=[torch.profiler.ProfilerActivity.CUDA]
                    ) as profiler:
                        _, taken = timed([(prompt, min(length, 64)) for prompt, length in calls[0]])
                    print(f"  the first 64 tokens: {1000 * taken:.0f} ms")
                    _print_kernels(profiler)
        raise _Measured


def _print_kernels(profiler: Any) -> None:
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(f"  {sum(kernel.self_device_time_total for kernel in kernels) / 1000:.0f} ms in kernels")
    for kernel in kernels[:_KERNELS_SHOWN]:
        print(f"  {kernel.self_device_time_total / 1000:7.1f} ms {kernel.count:6}x {kernel.key[:70]}")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("bench generate", description="Generate on one GPU and print tokens/s.")
    parser.add_argument(
        "words", nargs="*", metavar="CASE|KEY=VALUE", help="the cases' models; qwen3 by default"
    )
    parser.add_argument("--work", nargs="+", choices=GENERATION, default=["rollouts", "uniform", "single"])
    parser.add_argument("--calls", type=int, choices=[1, 2, 3], default=3, help="timed calls of each work")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one more, short call")
    arguments = parser.parse_args(argv)
    overrides = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word] or ["qwen3"]
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}; the cases are {', '.join(CASES)}")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch, suppress(_Measured):
            recipe = [*CASES[name].write(Path(scratch) / name), f"cache_dir={scratch}/cache", *overrides]
            nemo_lite.train(nemo_lite.load_config(recipe), callbacks=[_Clock(name, arguments)])
