"""The learning rate of each step."""

import math
from typing import Any

import torch

from nemo_lite.config.schema import OptimSettings
from nemo_lite.support import console


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """As in transformers: a warm-up starts from 0, and a decay ends at 0."""

    def __init__(self, optimizer: torch.optim.Optimizer, settings: OptimSettings, total_steps: int) -> None:
        warmup = settings.warmup_steps
        self.warmup = math.ceil(warmup * total_steps if warmup < 1 else warmup)
        if self.warmup >= total_steps > 1:
            console.warn(f"optim.warmup_steps={warmup:g} outlasts the run, so optim.lr is never reached.")
        self.settings, self.total_steps = settings, total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        done = min((step - self.warmup) / max(self.total_steps - self.warmup, 1), 1)
        decays = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        share = step / self.warmup if step < self.warmup else decays[self.settings.schedule]
        return [self.settings.lr * share] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The rate is worked out anew, as a resumed run may have another number of steps."""
        self.last_epoch = state_dict["step"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
