"""What the tests name by `_target_`."""

import os
import signal
from pathlib import Path

import lightning

from nemo_lite.losses import SigmoidLoss


class SignalAt(lightning.Callback):
    def __init__(self, step, name):
        self.step, self.number = step, signal.Signals[name]

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            os.kill(os.getpid(), self.number)


class WriteRate(lightning.Callback):
    def __init__(self, folder, note=""):
        self.folder, self.note = Path(folder), note

    def on_train_start(self, trainer, module):
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        (self.folder / f"rank{trainer.global_rank}.txt").write_text(f"{rate}{self.note}")


class BrokenLoss(SigmoidLoss):
    def forward(self, pairs):
        raise ZeroDivisionError("a fault of the user's")
