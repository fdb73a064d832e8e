"""`bench generate`: generated tokens a second, with the prompts' passes and the log-probabilities."""

import time
from typing import Any

import lightning
import numpy as np
import torch

from nemo_lite.bench.measure import Measured, print_kernels
from nemo_lite.bench.workload import GENERATION
from nemo_lite.config.schema import GenerateSettings
from nemo_lite.generation.requests import Decoding, Request, all_replies


class Clock(lightning.Callback):
    def __init__(self, case: str, work: list[str], calls: int, profile: bool) -> None:
        self._case, self._work, self._calls, self._profile = case, work, calls, profile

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

            for name in self._work:
                calls = GENERATION[name]()[: 1 + self._calls]
                tokens, seconds = np.array([timed(call) for call in calls]).T
                print(
                    f"RESULT nemo_lite {name} {self._case}: median {np.median((tokens / seconds)[1:]):.0f} "
                    f"tokens/s, seconds {' '.join(f'{each:.2f}' for each in seconds)} (the first warms up)",
                    flush=True,
                )
                if self._profile:
                    with torch.profiler.profile(
                        activities=[torch.profiler.ProfilerActivity.CUDA]
                    ) as profiler:
                        _, taken = timed([(prompt, min(length, 64)) for prompt, length in calls[0]])
                    print(f"  the first 64 tokens: {1000 * taken:.0f} ms")
                    print_kernels(profiler)
        raise Measured
