"""Time one case through `nemo_lite.train`, data loading and logging included."""

import gc
import math
from contextlib import suppress
from typing import Any

import lightning
import numpy as np
import torch

import nemo_lite
from nemo_lite.bench.workload import STEPS, WARM_UP, result_line
from nemo_lite.training.prepared_run import PreparedRun

_PEAK_FLOPS = 989e12  # dense bf16, by the H100 SXM's and H200's data sheets
_KERNELS_SHOWN = 32
_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


class Measured(Exception):
    """Ends the run before its export, which is no part of the figure."""


class _Clock(lightning.Callback):
    def __init__(self, name: str, profile: bool) -> None:
        self._name = name
        self._step_ends: list[Any] = []
        self._score_ends: list[Any] = []
        self._profiler = (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if profile else None
        )

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Time the reference pass too, which runs before the first step."""
        score = module.engine.score

        def timed_score(step: Any) -> torch.Tensor:
            outputs = score(step)
            self._score_ends.append(_now())
            return outputs

        module.engine.score = timed_score

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        vars(module.engine).pop("score", None)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._step_ends.append(_now())
        if trainer.global_step == STEPS:
            torch.cuda.synchronize()
            self._report(module)
        if trainer.global_step >= STEPS and self._profiler is None:
            raise Measured
        if trainer.global_step == STEPS:
            self._profiler.start()  # type: ignore[union-attr]
        elif trainer.global_step > STEPS:
            torch.cuda.synchronize()
            self._report_profile()
            raise Measured

    def _report(self, module: Any) -> None:
        prepared, seconds = module.prepared, _seconds_between(self._step_ends)
        if self._score_ends:  # each step is charged the reference pass on its rows; KTO scores twice a step
            passes = len(self._score_ends) // STEPS
            seconds += _seconds_between(self._score_ends[passes - 1 :: passes])
        batches = [prepared.order.batch(step) for step in range(WARM_UP, STEPS)]
        tokens = np.array([prepared.data.train.lengths[rows].sum() for rows in batches])
        flops = _model_flops(prepared, np.concatenate(batches), with_reference=bool(self._score_ends))
        line = result_line(self._name, tokens, seconds, torch.cuda.max_memory_allocated())
        print(
            line
            if math.isnan(flops) or module.teacher
            else f"{line}, MFU {flops / seconds.sum() / _PEAK_FLOPS:.0%}"
        )
        print("  steps:", *(f"{rate:.0f}" for rate in tokens / seconds), flush=True)
        if module.teacher:
            ends = []
            for number in range(STEPS):
                module.teacher.engine.score(module.trainer.train_dataloader.step(number))
                ends.append(_now())
            torch.cuda.synchronize()
            rate = np.median(tokens / _seconds_between(ends))
            print(f"  the teacher's forward pass alone: median {rate:.0f} tokens/s")

    def _report_profile(self) -> None:
        assert self._profiler is not None
        self._profiler.stop()
        print(f"  one more step: {self._step_ends[-2].elapsed_time(self._step_ends[-1]):.0f} ms")
        print_kernels(self._profiler)


def print_kernels(profiler: Any) -> None:
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    busy = sum(kernel.self_device_time_total for kernel in kernels)
    print(f"  {busy / 1000:.0f} ms in kernels")
    for kernel in kernels[:_KERNELS_SHOWN]:
        print(f"  {kernel.self_device_time_total / busy:6.1%} {kernel.count:5}x {kernel.key[:110]}")


def _now() -> Any:
    """An event marks this point of the device's work, without making the host wait for it."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds_between(ends: list[Any]) -> np.ndarray:
    return np.array([ends[step - 1].elapsed_time(ends[step]) / 1000 for step in range(WARM_UP, STEPS)])


def measure(name: str, overrides: list[str], profile: bool) -> None:
    run_until_measured(overrides + [f"trainer.max_steps={STEPS + 1}"] * profile, _Clock(name, profile))


def run_until_measured(overrides: list[str], clock: lightning.Callback) -> None:
    while gc.collect():  # the last case's model goes in two rounds
        pass
    torch.cuda.empty_cache()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with suppress(Measured):
        nemo_lite.train(nemo_lite.load_config(overrides), callbacks=[clock])


def _model_flops(prepared: PreparedRun, rows: np.ndarray, with_reference: bool) -> float:
    """The least that these rows need: a shared prompt once, logits for targets only, nothing recomputed."""
    model, examples, task = prepared.architecture, prepared.data.train, prepared.task
    lengths, prompts = examples.lengths[rows].astype(float), examples.prompt_lengths[rows].astype(float)
    shared = prompts * prepared.has_pairs
    share = _share_of_experts(prepared)
    active = sum(row.size * (1 if row.expert is None else share) for row in model.layer_tensors if row.target)
    linear = 2 * active * (lengths.sum() - shared.sum())
    if not task.has_head:
        linear += 2 * model.vocab_size * model.hidden_size * examples.target_counts[rows].sum()

    def pairs(sizes: np.ndarray, window: float) -> float:
        """How many queries meet a key in sequences of these sizes."""
        return (sizes**2 - (sizes - window).clip(0) ** 2).sum() / 2

    attention = sum(
        2
        * each.heads
        * (each.head_dim + each.value_dim)
        * (pairs(lengths, window or np.inf) - pairs(shared, window or np.inf))
        for each, window in zip(model.attentions, model.windows, strict=True)
    )
    scoring_passes = task.needs_kl + (1 + task.needs_kl) * (task.needs_reference and with_reference)
    backward = linear * (1 if prepared.settings.peft.is_lora else 2) + 2 * attention
    return (linear + attention) * (1 + scoring_passes) + backward


def _share_of_experts(prepared: PreparedRun) -> float:
    """The share of a layer's experts that one token runs. It is NaN if the model's config does not tell."""
    model, config = prepared.architecture, prepared.source.text_config
    if model.experts:
        return model.experts.chosen / model.experts.count
    rows = [row for row in model.layer_tensors if row.expert is not None]
    count = max((row.expert + 1 if isinstance(row.expert, int) else row.shape[0] for row in rows), default=1)
    chosen = next(filter(None, map(config.get, _CHOSEN_EXPERTS)), None)
    return chosen / count if isinstance(chosen, int) else math.nan
