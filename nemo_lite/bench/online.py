"""`bench online`: whole steps of GRPO, or of distillation on the student's samples."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from tokenizers import Tokenizer, models

from nemo_lite.bench.cases import Case
from nemo_lite.bench.measure import Measured
from nemo_lite.bench.workload import GENERATION, SHAPES, result_line
from nemo_lite.generation.requests import Decoding, Generator, Reply, Request

_SAMPLES, _LONGEST = 8, 2048
_GAP = "sampling/sampling_logp_difference"


def random_reward(completions: list[str], **_: Any) -> list[float]:
    """No group ties, so every completion is trained."""
    return np.random.default_rng().random(len(completions)).tolist()


def recipe(case: Case, folder: Path) -> list[str]:
    """The case's model, with the prompts of `rollouts`. Every token has a word, so that decoding is timed."""
    task = "distill" if case.teacher else "grpo"
    overrides, size = replace(case, task=task).write(folder), SHAPES[case.shape]["vocab_size"]
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size)}, unk_token="w0"))
    for model in folder.glob("*/config.json"):
        words.save(str(model.with_name("tokenizer.json")))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}
        model.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    calls = GENERATION["rollouts"]()
    prompts = [[token % size for token in prompt] for call in calls for prompt, _ in call[::_SAMPLES]]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    return [
        *overrides,
        f"data.global_batch_size={len(calls[0]) // _SAMPLES}",
        f"generate.samples={_SAMPLES}",
        f"generate.max_new_tokens={_LONGEST}",
        "task.on_policy=1" if task == "distill" else f"+rewards.random={__name__}.random_reward",
    ]


class Clock(lightning.Callback):
    def __init__(self, name: str, steps: int) -> None:
        """The first step warms up, and is not among the `steps`."""
        self._name, self._steps = name, steps
        self._lengths = [length for call in GENERATION["rollouts"]() for _, length in call]
        self._ends: list[float] = []
        self._generating: list[float] = []
        self._tokens: list[int] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        sampler = module.online.sampler
        live = sampler.generator

        @contextmanager
        def with_given_lengths() -> Iterator[Generator]:
            """Random weights would not stop by themselves."""

            def generate(requests: Sequence[Request], decoding: Decoding) -> Iterator[dict[int, Reply]]:
                *_, rows, samples = np.array([each.seed for each in requests]).T
                limited = [
                    replace(each, max_new_tokens=min(self._lengths[number], each.max_new_tokens))
                    for each, number in zip(requests, rows * _SAMPLES + samples, strict=True)
                ]
                self._tokens.append(sum(each.max_new_tokens for each in limited))
                return generator(limited, replace(decoding, stop_ids=()))

            torch.cuda.synchronize()
            started = time.perf_counter()
            with live() as generator:
                yield generate
            self._generating.append(time.perf_counter() - started)

        sampler.generator = with_given_lengths

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        torch.cuda.synchronize()
        self._ends.append(time.perf_counter())
        if trainer.global_step <= self._steps:
            return
        seconds, generating, metrics = np.diff(self._ends), np.array(self._generating[1:]), outputs["metrics"]
        line = result_line(self._name, np.array(self._tokens[1:]), seconds, torch.cuda.max_memory_allocated())
        rest = (seconds - generating).mean()
        print(f"{line}; a step's mean seconds: generating {generating.mean():.2f}, the rest {rest:.2f}")
        if f"{_GAP}/mean" in metrics:
            mean, most = metrics[f"{_GAP}/mean"], metrics[f"{_GAP}/max"]
            print(f"  the sampler's log-probabilities differ by {mean:.4f}, and at most by {most:.3f}")
        raise Measured
