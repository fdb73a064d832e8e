"""A short run on 12 rows, ways to break it off, and its comparison with an unbroken one."""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import lightning
import pytest
import torch
from safetensors.torch import load_file

from nemo_lite import cli
from nemo_lite.support.errors import Preempted
from tests import models

WORDS = ["ant", "bee", "camel", "dog", "eagle", "fox", "giraffe", "hen", "ibis", "jay", "koala", "lynx"]
ROWS = {
    "sft": [{"prompt": f"{word}:", "completion": word[::-1]} for word in WORDS],
    "dpo": [{"prompt": f"{word}:", "chosen": word[::-1], "rejected": word} for word in WORDS],
    "seq_cls": [{"text": word, "label": len(word) % 3} for word in WORDS],
}
_SCRATCH = functools.cache(tempfile.TemporaryDirectory)


def options(task="sft"):
    """Three steps an epoch. With this eps Adam does not blow the rounding of a tiny gradient up."""
    rows = Path(_SCRATCH().name) / f"{task}.jsonl"
    if not rows.exists():
        models.write_rows(rows, ROWS[task])
    return [
        f"task={task}",
        f"data.train={rows}",
        "data.global_batch_size=4",
        "optim.lr=3e-3",
        "optim.eps=1e-3",
    ]


def validated():
    return options()[1].replace("data.train", "data.val")


def train(folder, *overrides, task="sft", callbacks=()):
    return models.train(folder, *options(task), *overrides, callbacks=callbacks)


@functools.cache
def unbroken(*overrides, task="sft"):
    """The folder of a finished run, which tests share and so must not change."""
    return train(tempfile.mkdtemp(dir=_SCRATCH().name), *overrides, task=task).output_dir


def preempt(folder, step, *overrides, task="sft", callbacks=()):
    with pytest.raises(Preempted, match=f"SIGUSR1 stopped the run after step {step}; resume=auto"):
        signaller = Signal(signal.SIGUSR1, step)
        train(folder, "resume=auto", *overrides, task=task, callbacks=[signaller, *callbacks])


class At(lightning.Callback):
    """Acts on one rank as `step` begins."""

    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank:
            self.action(module)


class Signal(lightning.Callback):
    """Signals one rank in the middle of `step`."""

    def __init__(self, number, step, rank=0):
        self.number, self.step, self.rank = number, step, rank

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank:
            os.kill(os.getpid(), self.number)


class Steps(lightning.Callback):
    """The steps that this call trained, each with its rows' keys."""

    def __init__(self):
        self.rows = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, *_):
        self.rows[trainer.global_step] = batch.keys.tolist()


class Pids(lightning.Callback):
    def __init__(self, folder):
        self.folder = folder

    def setup(self, *_, **__):
        (self.folder / f"{os.getpid()}.pid").touch()

    def assert_ended(self, count):
        pids = [int(path.stem) for path in self.folder.glob("*.pid")]
        assert len(pids) == count
        deadline = time.monotonic() + 10
        while (alive := list(filter(_is_running, pids))) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not alive


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def start_process(function, *arguments):
    """Forked from the ranks' server, so it need not import anything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nemo_lite.launch.preload"])
    process = context.Process(target=_process_main, args=(dict(os.environ), function, *arguments))
    process.start()
    return process


def _process_main(environment, function, *arguments):
    os.environ.update(environment)
    sys.exit(function(*arguments))


def exit_status(process):
    process.join(120)
    process.kill()
    return process.exitcode


def command(overrides, environment, errors):
    """`nemo-lite train`, for `start_process`."""
    os.environ.update(environment)
    with errors.open("w") as sys.stderr:
        status = cli.main(["train", "trainer.accelerator=cpu", "logger=none", *overrides])
    sys.stderr = sys.__stderr__
    return status


def weights(hf):
    return {name: tensor for path in hf.glob("*.safetensors") for name, tensor in load_file(path).items()}


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in (folder / "checkpoints").iterdir())


def contents(folder):
    found = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in found}


def assert_same_run(folder, expected, tolerance=0.0):
    """Every line of metrics.jsonl, and the exported weights. In one layout they agree to the bit."""
    ours, theirs = (models.metric_lines(each, "step") for each in (folder, expected))
    assert [(line["step"], *line) for line in ours] == [(line["step"], *line) for line in theirs]
    for line, wanted in zip(ours, theirs, strict=True):
        for name in line.keys() & {"loss", "grad_norm", "lr", "val_loss", "test_loss"}:
            assert line[name] == pytest.approx(wanted[name], rel=tolerance, abs=0), (name, line["step"])
    assert weights(expected / "hf")
    torch.testing.assert_close(weights(folder / "hf"), weights(expected / "hf"), rtol=0, atol=tolerance)
