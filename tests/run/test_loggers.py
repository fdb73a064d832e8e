"""A logger that cannot start gets one message, and one that fails later costs the run nothing."""

import errno
import os
import signal
import time
from pathlib import Path

import lightning
import pytest
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from tensorboard.summary.writer.record_writer import RecordWriter

from nemo_lite import NemoLiteError
from tests.run import runs
from tests.run.runs import At, assert_same_run, saved_steps, train, unbroken, validated


def shipped_callback(name, option):
    return f"+callbacks.own={{_target_: lightning.pytorch.callbacks.{name}, {option}}}"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["logger=tensorboard", "+logger.nope=1"], "The logger could not start .*nope"),
        (["logger=wandb", "logger.offline=true", "+logger.nope=1"], "The logger could not start .*nope"),
        (
            ["logger=csv", "+logger.flush_logs_every_n_steps=abc"],
            "flush_logs_every_n_steps should be a number",
        ),
        (
            ["callbacks=early_stopping", "callbacks.early_stopping.patience=abc"],
            "patience should be a number",
        ),
        (
            ["callbacks=early_stopping", "callbacks.early_stopping.patience=null"],
            "patience should be a number",
        ),
        ([shipped_callback("ModelCheckpoint", "train_time_interval: 3")], "interval should be a duration"),
        ([shipped_callback("ModelCheckpoint", "filename: [a]")], "filename should be text"),
        ([shipped_callback("WeightAveraging", "avg_fn: mean")], "averages with a function"),
    ],
)
def test_a_bad_argument_is_named_before_the_first_step(tmp_path, overrides, message):
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path, validated(), *overrides)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_advice_for_a_duration_works(tmp_path):
    interval = "train_time_interval: {_target_: datetime.timedelta, minutes: 30}"
    assert train(tmp_path, "trainer.max_steps=1", shipped_callback("ModelCheckpoint", interval)).metrics


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("logger", "owner", "method"), [("tensorboard", RecordWriter, "write"), ("csv", ExperimentWriter, "save")]
)
def test_a_failing_logger_gets_one_warning(tmp_path, monkeypatch, capsys, logger, owner, method):
    fill = At(3, lambda _: monkeypatch.setattr(owner, method, no_space))
    train(tmp_path, f"logger={logger}", callbacks=[fill])
    (line,) = capsys.readouterr().err.splitlines()
    assert "The logger failed (OSError: [Errno 28] No space left on device)" in line
    assert_same_run(tmp_path, unbroken())


class TerminateTree(lightning.Callback):
    """Sends SIGTERM to this process and to its children, as SLURM does, in the validation of step 3."""

    def on_validation_batch_start(self, trainer, module, batch, index, *_):
        if trainer.global_step == 3 and index == 0:
            lists = Path("/proc/self/task").glob("*/children")
            children = [int(pid) for path in lists for pid in path.read_text().split()]
            assert children
            for pid in (*children, os.getpid()):
                os.kill(pid, signal.SIGTERM)
            time.sleep(1)


def test_sigterm_to_wandbs_service_too_still_saves(tmp_path):
    environment = {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
    environment["WANDB_ERROR_REPORTING"] = "false"
    overrides = [
        *runs.options(),
        validated(),
        "logger=wandb",
        "logger.offline=true",
        f"output_dir={tmp_path / 'run'}",
    ]
    overrides.append(f"+callbacks.stop._target_={__name__}.TerminateTree")
    status = runs.exit_status(runs.start_process(runs.command, overrides, environment, tmp_path / "errors"))
    errors = (tmp_path / "errors").read_text()
    assert status == 143 and saved_steps(tmp_path / "run") == [3]
    assert "SIGTERM stopped the run after step 3" in errors and "Traceback" not in errors
