"""When a run saves, what it keeps, and which step it exports."""

import shutil
import threading

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from nemo_lite import NemoLiteError, cli
from nemo_lite.checkpoint import io
from nemo_lite.checkpoint.tensors import stored_weights
from tests.models import metric_lines
from tests.run.runs import (
    At,
    Steps,
    assert_same_run,
    preempt,
    saved_steps,
    train,
    unbroken,
    validated,
    weights,
)


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        (["checkpoint.every_n_steps=2"], [8, 9]),
        (["checkpoint.every_n_steps=2", "checkpoint.keep_last=4"], [4, 6, 8, 9]),
        (["checkpoint.every_minutes=1e-9", "checkpoint.keep_last=3", "trainer.max_steps=4"], [2, 3, 4]),
    ],
)
def test_the_newest_are_kept(overrides, kept):
    assert saved_steps(unbroken(*overrides)) == kept


def test_every_nth_epoch_is_saved_also_after_a_resume_in_mid_epoch(tmp_path):
    overrides = ["checkpoint.every_n_epochs=2", "checkpoint.keep_last=9", "trainer.max_epochs=5"]
    preempt(tmp_path, 7, *overrides)
    train(tmp_path, "resume=auto", *overrides)
    assert saved_steps(tmp_path) == [6, 7, 12, 15]


@pytest.mark.parametrize(
    ("interval", "steps"),
    [("1.0", [0, 3, 4]), ("1", [0, 1, 2, 3, 4]), ("0.7", [0, 2, 4]), ("2.0", [0, 2, 4])],
)
def test_a_validation_interval_with_a_point_is_a_share_of_an_epoch(tmp_path, interval, steps):
    train(tmp_path, validated(), "trainer.max_steps=4", f"trainer.val_check_interval={interval}")
    assert [line["step"] for line in metric_lines(tmp_path, "val_loss")] == steps


def test_keep_last_0_writes_none_and_so_cannot_go_on(tmp_path):
    train(tmp_path, "checkpoint.keep_last=0", "trainer.max_steps=1")
    assert (tmp_path / "hf").is_dir() and not (tmp_path / "checkpoints").exists()
    with pytest.raises(NemoLiteError, match="no checkpoint to go on from"):
        train(tmp_path, "resume=auto", "trainer.max_steps=2")


def test_a_background_save_holds_its_own_step_while_training_goes_on(tmp_path, monkeypatch):
    later_step, save_boxes, waited = threading.Event(), io.save_boxes, []

    def slow(*arguments):
        waited.append(later_step.wait(20))
        return save_boxes(*arguments)

    monkeypatch.setattr(io, "save_boxes", slow)
    overrides = ["checkpoint.background=true", "checkpoint.every_n_steps=5"]
    train(tmp_path / "run", *overrides, callbacks=[At(8, lambda _: later_step.set())])
    assert waited == [True, True]
    train(tmp_path / "resumed", f"resume={tmp_path / 'run/checkpoints/step-000005'}")
    assert_same_run(tmp_path / "resumed", unbroken())


class Peak(lightning.Callback):
    """A metric that is best at step 2."""

    def on_validation_epoch_end(self, trainer, module):
        module.log("val_peak", -abs(trainer.global_step - 2.0), sync_dist=True)


def monitored():
    test = validated().replace("data.val", "data.test")
    return [
        validated(),
        test,
        "trainer.val_check_interval=1",
        "checkpoint.monitor=val_peak",
        "checkpoint.keep_last=1",
    ]


def assert_step_2_is_exported_and_tested(folder):
    best = dict(stored_weights(folder / "checkpoints" / "step-000002"))
    torch.testing.assert_close(weights(folder / "hf"), best, rtol=0, atol=0)
    (test,), validations = metric_lines(folder, "test_loss"), metric_lines(folder, "val_loss")
    assert test["test_loss"] == pytest.approx(validations[2]["val_loss"], rel=1e-5)
    assert test["test_loss"] != pytest.approx(validations[-1]["val_loss"], rel=1e-3)


def test_the_best_is_kept_exported_and_tested_also_after_moving_folder_and_layout(tmp_path):
    overrides = [*monitored(), "trainer.max_steps=5"]
    preempt(tmp_path / "first", 4, *overrides, callbacks=[Peak()])
    assert saved_steps(tmp_path / "first") == [2, 4]
    layout = ["trainer.devices=2", "checkpoint.background=true"]
    train(tmp_path / "run", f"resume={tmp_path / 'first'}", *overrides, *layout, callbacks=[Peak()])
    assert saved_steps(tmp_path / "run") == [2, 5]
    assert_step_2_is_exported_and_tested(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "hf")
    train(tmp_path / "run", "resume=auto", *overrides)
    assert_step_2_is_exported_and_tested(tmp_path / "run")


def test_an_early_stop_finishes_the_run_even_if_a_signal_comes_in_the_same_step(tmp_path):
    def callbacks():
        return [Peak(), EarlyStopping("val_peak", mode="max", patience=2)]

    preempt(tmp_path, 4, *monitored(), callbacks=callbacks())
    steps = Steps()
    for _ in range(2):
        train(tmp_path, "resume=auto", *monitored(), callbacks=[*callbacks(), steps])
    assert not steps.rows and saved_steps(tmp_path) == [2, 4]
    assert_step_2_is_exported_and_tested(tmp_path)


def test_each_job_gets_the_whole_time_limit(tmp_path):
    def use_up_the_hour(module):
        (timer,) = [each for each in module.trainer.callbacks if type(each).__name__ == "Timer"]
        timer._offset = 3600

    limit = "+trainer.max_time={hours:1}"
    train(tmp_path, limit, callbacks=[At(2, use_up_the_hour)])
    assert saved_steps(tmp_path) == [2] and (tmp_path / "hf").is_dir()
    train(tmp_path, "resume=auto", limit)
    assert_same_run(tmp_path, unbroken())


def test_a_monitor_that_cannot_work_is_refused_before_the_first_step(tmp_path):
    steps = Steps()
    for number, (overrides, message) in enumerate(
        [
            ([], "needs validation rows"),
            ([validated()], "val_los is not a validation metric. These are: val_loss"),
            ([validated(), "+trainer.limit_val_batches=0"], "turns validation off"),
        ]
    ):
        with pytest.raises(NemoLiteError, match=message):
            train(tmp_path / str(number), "checkpoint.monitor=val_los", *overrides, callbacks=[steps])
    assert not steps.rows


def test_a_small_share_of_the_validation_batches_is_one_batch(tmp_path):
    def val_loss(limit):
        overrides = validated(), "trainer.max_steps=1", f"+trainer.limit_val_batches={limit}"
        return train(tmp_path / limit, *overrides).metrics["val_loss"]

    assert val_loss("0.1") == val_loss("1") != val_loss("1.0")


def test_a_checkpoint_of_only_weights_exports_but_does_not_resume(tmp_path):
    small = ["checkpoint.weights_only=true", "checkpoint.every_n_steps=4", "resume=auto"]
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "broken", *small, callbacks=[At(6, lambda _: 1 / 0)])
    with pytest.raises(NemoLiteError, match=r"holds only weights.*nemo-lite export"):
        train(tmp_path / "broken", *small)
    for _ in range(2):  # A finished run needs no optimizer to see that it is finished.
        train(tmp_path / "run", *small)
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "again" / "hf")]) == 0
    torch.testing.assert_close(weights(tmp_path / "again"), weights(unbroken()), rtol=0, atol=0)
    ours, whole = (
        sum(file.stat().st_size for file in (run / "checkpoints" / "step-000009").rglob("*"))
        for run in (tmp_path / "run", unbroken())
    )
    assert ours < 0.4 * whole
