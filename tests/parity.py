"""Run `verify`'s check for many recipes in one set of ranks, as starting ranks is the slow part."""

import time
import traceback
from datetime import timedelta

import lightning
import torch

from nemo_lite.commands.verify.check import Check
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.support import console
from tests.models import make_model, write_rows
from tests.rows import HEADS, make_rows
from tests.settings import settings_for


class GradientRecorder(lightning.Callback):
    """On one rank: the last step's gradients before clipping, by transformers' names."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        from nemo_lite.training.state import boxes

        self.gradients = {name: torch.zeros(shape) for name, shape in module.prepared.trained.items()}
        for box in boxes(module.engine, lambda shard: {"": shard.grad}, each_once=True):
            box.within(self.gradients[box.key]).copy_(box.values)


def prepare(folder, task, overrides, model=None, rows=None):
    folder.mkdir(parents=True, exist_ok=True)
    path = make_model(folder / "model", HEADS.get(task), **model or {})
    data = write_rows(folder / "rows.jsonl", rows or make_rows(task))
    common = [f"task={task}", f"model.path={path}", f"data.train={data}", "output_dir=unused"]
    settings = settings_for("trainer.accelerator=cpu", *common, *overrides.split())
    return Check.prepare(settings, Hardware.resolve(settings), folder)


def run_checks(checks, *callbacks):
    """By name, each check's report or its traceback. All must ask for the same ranks."""
    (hardware,) = {check.hardware.layout.world_size: check.hardware for check in checks.values()}.values()

    def run(name, check):
        started = time.perf_counter()
        try:
            report = check(*callbacks)
        except Exception as error:
            if hardware.layout.world_size > 1:  # The other ranks would wait for this one.
                raise RuntimeError(f"The check {name!r} failed.") from error
            report = traceback.format_exc(limit=-6)
        console.info(f"CHECKED {name} in {time.perf_counter() - started:.1f} s: {summary(report)}")
        return report

    return run_on_ranks(
        lambda: {name: run(name, check) for name, check in checks.items()}, hardware, timedelta(minutes=2)
    )


def summary(report):
    if isinstance(report, str):
        return report
    (name, error), found, allowed = report.worst[0], report.errors, report.tolerances
    return (
        f"loss {found.loss:.1e} of {allowed.loss:.1e}, norm {found.norm:.1e} of {allowed.norm:.1e}, "
        f"gradient {error:.1e} of {allowed.gradients[name]:.1e} ({name})"
    )


def assert_matches(report, tolerance):
    assert not isinstance(report, str), report
    assert report.worst[0][1] < tolerance, report.worst[:5]
    assert report.errors.loss < tolerance, (report.loss, report.expected_loss)
    assert report.errors.norm < tolerance
    assert report.flips.passed, report.flips
