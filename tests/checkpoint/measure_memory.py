"""The figures of docs/checkpoints.md.

MALLOC_MMAP_THRESHOLD_=65536 python -m tests.checkpoint.measure_memory

The variable makes freed memory go back to the system, so that no measurement reuses another's.
"""

import re
import tempfile
from pathlib import Path

import lightning
import torch.distributed as dist

from tests.models import make_model
from tests.run.runs import train


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Measure(lightning.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, module):
        from nemo_lite.checkpoint import tensors
        from nemo_lite.training import state

        def save(**options):
            trainer.save_checkpoint(self.folder / f"dp{trainer.world_size}", False, options)
            trainer.strategy.checkpoint_io.wait()

        def load(dp):
            boxes = state.snapshot(module.engine, module.prepared, 1, True, None).boxes
            tensors.load_boxes(boxes, self.folder / f"dp{dp}")

        actions = {
            "blocking save": save,
            "load": lambda: load(trainer.world_size),
            "load of DP=1's": lambda: load(1),
            "weights' all-gather": lambda: module.engine.optimizer.masters_changed(1),
            "background save": lambda: save(then=lambda: None),
        }
        for name, action in actions.items():
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident_mib("VmRSS")
            action()
            peaks = [0.0] * trainer.world_size
            dist.all_gather_object(peaks, resident_mib("VmHWM") - before)
            trainer.print(
                f"RESULT DP={len(peaks)} {name}: {max(peaks):.0f} MiB a rank, {sum(peaks):.0f} in all"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 16384}
        model = f"model.path={make_model(root / 'model', **shape)}"
        for dp in (1, 2, 4):
            overrides = [model, f"trainer.devices={dp}", "trainer.max_steps=1", "checkpoint.background=true"]
            train(root / f"run{dp}", *overrides, callbacks=[Measure(root)])
