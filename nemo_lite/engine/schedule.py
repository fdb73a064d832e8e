"""The learning rate of each step."""

import math
from typing import Any

import torch

from nemo_lite.config.schema import OptimSettings
from nemo_lite.support import console


class RateCurve:
    """As in transformers: a warm-up starts from 0, and a decay would reach its floor after the last step."""

    def __init__(self, settings: OptimSettings, total_steps: int) -> None:
        self.settings, self.total_steps = settings, total_steps
        self.warmup = _in_steps(settings.warmup_steps, total_steps)
        if settings.warmup_steps < 1:  # A warm-up starts from 0, so a run of one step would learn nothing.
            self.warmup = min(self.warmup, total_steps - 1)
        self.decay_start = self.warmup
        if self.warmup >= total_steps:
            console.warn(
                f"optim.warmup_steps={settings.warmup_steps:g} outlasts the run, "
                "so optim.lr is never reached."
            )
        elif settings.schedule == "wsd":
            wanted_start = total_steps - _in_steps(settings.decay_steps, total_steps)
            self.decay_start = max(wanted_start, self.warmup)
            if wanted_start < self.warmup:
                console.warn(
                    f"optim.decay_steps={settings.decay_steps:g} is more than the warm-up leaves of the run, "
                    f"so the rate decays over the last {total_steps - self.warmup:,} steps."
                )

    def rate(self, steps_taken: int) -> float:
        return self.settings.lr * self._share_of_peak(steps_taken)

    def _share_of_peak(self, step: int) -> float:
        if step < self.warmup:
            return step / self.warmup
        if step < self.decay_start or self.settings.schedule == "constant":
            return 1.0
        done = min((step - self.decay_start) / max(self.total_steps - self.decay_start, 1), 1)
        decay = (1 + math.cos(math.pi * done)) / 2 if self.settings.schedule == "cosine" else 1 - done
        floor = self.settings.min_lr_ratio
        return floor + (1 - floor) * decay


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer: torch.optim.Optimizer, settings: OptimSettings, total_steps: int) -> None:
        self._curve = RateCurve(settings, total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [self._curve.rate(self.last_epoch)] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The rate is worked out anew, as a resumed run may have another number of steps."""
        self.last_epoch = state_dict["step"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate


def _in_steps(length: float, total_steps: int) -> int:
    """A length below 1 is a share of all steps."""
    return math.ceil(length * total_steps if length < 1 else length)
