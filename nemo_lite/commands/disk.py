"""The disk space that a run needs."""

import math
import shutil
from dataclasses import dataclass

from nemo_lite.backends.runtime import Runtime
from nemo_lite.checkpoint.run_folder import RunFolder, save_periods
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun


@dataclass(frozen=True)
class DiskNeed:
    export: int  # The sizes are in bytes.
    largest_export: int  # A merged adapter is written in fp32 if bf16 would lose its update.
    checkpoint: int
    checkpoints_at_once: int  # The oldest is removed only after the next is whole.

    @classmethod
    def of(cls, prepared: PreparedRun, runtime: Runtime, steps: int) -> "DiskNeed":
        settings = prepared.settings.checkpoint
        weights = sum(map(math.prod, prepared.architecture.shapes(prepared.head_size).values()))
        trained = sum(map(math.prod, prepared.trained.values()))
        at_once = min(settings.keep_last + 1 + bool(settings.monitor), steps) if settings.keep_last else 0
        # Each trained value has an fp32 weight, and as a rule Adam's two moments.
        export, checkpoint = weights * runtime.dtype.itemsize, trained * (4 if settings.weights_only else 12)
        return cls(export, weights * 4 if prepared.settings.peft.is_lora else export, checkpoint, at_once)

    @property
    def least(self) -> int:
        return self.export + self.checkpoint * min(self.checkpoints_at_once, 1)

    @property
    def most(self) -> int:
        return self.largest_export + self.checkpoint * self.checkpoints_at_once


def check_disk(prepared: PreparedRun, runtime: Runtime, folder: RunFolder, steps: int) -> None:
    need, free = DiskNeed.of(prepared, runtime, steps), shutil.disk_usage(folder.path).free
    facts = (
        f"{folder.path} has {free / 2**30:.2f} GiB of disk free. "
        f"The export takes up to {need.largest_export / 2**30:.2f} GiB, "
        f"and each of up to {need.checkpoints_at_once} checkpoints {need.checkpoint / 2**30:.2f} GiB. "
        "Free some space, choose another output_dir, or lower checkpoint.keep_last."
    )
    reusable = len(folder.checkpoints()) * need.checkpoint
    settings = prepared.settings.checkpoint
    # How many saves the clock or the monitor will ask for is not known yet.
    period = min(save_periods(settings, prepared.order.steps_per_epoch), default=math.inf)
    certain = min(math.ceil(steps / period), settings.keep_last + 1)
    if free < need.least or free + reusable < need.export + need.checkpoint * certain:
        raise NemoLiteError(facts)
    if free + reusable < need.most:
        console.warn(facts)
