"""Signals, kills and failing ranks: all ranks end, one message says why, and no work is lost."""

import os
import signal
import time
from multiprocessing import forkserver

import lightning
import pytest
import torch

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint import tensors
from nemo_lite.support import files
from nemo_lite.support.errors import Preempted
from nemo_lite.training.module import GPTModule
from tests.models import metric_lines
from tests.run import runs
from tests.run.runs import At, Pids, Signal, Steps, assert_same_run, saved_steps, train, unbroken

TWO = "trainer.devices=2"


def test_a_signal_to_the_supervisor_or_to_one_rank_finishes_the_step_and_saves(tmp_path):
    folder, pids, supervisor = tmp_path / "run", Pids(tmp_path), os.getpid()

    def signal_supervisor(_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(supervisor, signal.SIGTERM)
        time.sleep(1)  # for it to be passed on within this step
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    for step, sender, number in [
        (2, At(2, signal_supervisor), signal.SIGTERM),
        (4, Signal(signal.SIGUSR1, 4, rank=1), signal.SIGUSR1),
    ]:
        with pytest.raises(Preempted, match=f"{number.name} stopped the run after step {step}") as stopped:
            train(folder, "resume=auto", TWO, "checkpoint.background=true", callbacks=[sender, pids])
        assert stopped.value.exit_status == 128 + number
        assert saved_steps(folder)[-1] == metric_lines(folder)[-1]["step"] == step
    pids.assert_ended(4)
    assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    train(folder, "resume=auto")
    assert_same_run(folder, unbroken(), 1e-5)


class Terminate(Signal):
    def __init__(self):
        super().__init__(signal.SIGTERM, 2)


def test_the_command_exits_with_the_signals_status_and_one_line(tmp_path):
    overrides = [
        *runs.options(),
        f"output_dir={tmp_path / 'run'}",
        f"+callbacks.stop._target_={__name__}.Terminate",
    ]
    assert runs.exit_status(runs.start_process(runs.command, overrides, {}, tmp_path / "errors")) == 143
    (line,) = (tmp_path / "errors").read_text().splitlines()
    assert "SIGTERM stopped the run after step 2" in line


def test_a_signal_before_the_first_step_stops_at_once(tmp_path):
    class Early(lightning.Callback):
        def on_validation_start(self, trainer, module):
            if trainer.global_rank == 1:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Preempted, match="SIGTERM stopped the run, with nothing new to save"):
        train(tmp_path, TWO, runs.validated(), callbacks=[Early()])
    assert not (tmp_path / "checkpoints").exists()


def test_a_signal_before_the_first_step_has_nothing_to_log(tmp_path):
    early = lightning.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(Preempted, match="with nothing new to save"):
        train(tmp_path, "logger=csv", callbacks=[early])


def test_a_signal_during_the_export_waits_for_the_last_checkpoint(tmp_path, monkeypatch):
    export, steps = GPTModule.export_hf, Steps()
    with monkeypatch.context() as patch:
        patch.setattr(GPTModule, "export_hf", lambda *a: (signal.raise_signal(signal.SIGTERM), export(*a)))
        for outcome in ("after step 9", "with nothing new to save"):  # The second job has no step to take.
            with pytest.raises(Preempted, match=outcome):
                train(tmp_path, "resume=auto")
    train(tmp_path, "resume=auto", callbacks=[steps])
    assert not steps.rows
    assert_same_run(tmp_path, unbroken())


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in(owner, name, call=1):
    def arm(_module):
        function, calls = getattr(owner, name), iter(range(1, call + 1))
        setattr(owner, name, lambda *arguments: (die if next(calls) == call else function)(*arguments))

    return arm


def train_until_killed(folder, moment):
    """Saves come after every second step."""
    killer = {
        "before any save": At(2, die),
        "between saves": At(4, die),
        "amid the tensors": At(4, die_in(tensors, "_append", call=20)),
        "before the rename": At(4, die_in(files, "publish_draft")),
        "amid removing the older one": At(4, die_in(files, "discard_draft", call=3)),
        "amid the last save": At(9, die_in(tensors, "_append", call=20)),
        "amid the export": At(9, die_in(files, "publish_draft", call=2)),
    }[moment]
    train(folder, "resume=auto", "checkpoint.every_n_steps=2", "checkpoint.keep_last=1", callbacks=[killer])


def test_sigkill_at_any_moment_resumes_to_the_unbroken_run(tmp_path):
    left_behind = {
        "before any save": [],
        "between saves": ["step-000002"],
        "amid the tensors": [".step-000004.partial", "step-000002"],
        "before the rename": [".step-000004.partial", "step-000002"],
        "amid removing the older one": [".step-000002.partial", "step-000004"],
        "amid the last save": [".step-000009.partial", "step-000008"],
        "amid the export": ["step-000009"],
    }
    for moment, names in left_behind.items():
        assert runs.exit_status(runs.start_process(train_until_killed, tmp_path, moment)) == -signal.SIGKILL
        assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == names, moment
        assert not (tmp_path / "hf").exists()
    train(tmp_path, "resume=auto")
    assert not list(tmp_path.rglob(".*.partial"))
    assert_same_run(tmp_path, unbroken())


def test_a_rank_killed_amid_a_background_save_ends_all_and_the_run_resumes(tmp_path):
    folder, pids = tmp_path / "run", Pids(tmp_path)

    def arm(module):
        module.trainer.strategy.checkpoint_io.wait()
        die_in(tensors, "_append", call=10)(module)

    overrides = ["checkpoint.every_n_steps=2", "checkpoint.background=true"]
    with pytest.raises(NemoLiteError, match="Rank 1 was ended by SIGKILL, so all ranks were stopped"):
        train(folder, TWO, *overrides, callbacks=[At(4, arm, rank=1), pids])
    pids.assert_ended(2)
    assert sorted(os.listdir(folder / "checkpoints")) == [".step-000004.partial", "step-000002"]
    train(folder, "resume=auto")
    assert_same_run(folder, unbroken(), 1e-5)


def test_a_failing_rank_ends_all_with_its_traceback(tmp_path):
    pids = Pids(tmp_path)
    with pytest.raises(RuntimeError, match=r"(?s)Rank 1 failed.*KeyError: 'a bug'"):
        train(tmp_path / "run", TWO, callbacks=[At(2, lambda _: {}["a bug"], rank=1), pids])
    pids.assert_ended(2)


def test_a_hung_rank_ends_all_within_the_time_out(tmp_path):
    pids, hung_at = Pids(tmp_path), tmp_path / "hung"
    hang = At(2, lambda _: (hung_at.touch(), time.sleep(300)), rank=1)
    with pytest.raises(
        NemoLiteError, match=r"waited 0.05 minutes.*timeout_minutes.*No word came from rank 1"
    ):
        train(tmp_path / "run", TWO, "parallel.timeout_minutes=0.05", callbacks=[hang, pids])
    assert 3 <= time.time() - hung_at.stat().st_mtime < 9
    pids.assert_ended(2)


def supervise_until_killed(folder, address):
    # The ranks come from the fork server that is running already, as a new one takes ten seconds to start.
    forkserver._forkserver._forkserver_address, forkserver._forkserver.ensure_running = address, lambda: None
    hang = At(1, lambda _: time.sleep(300), rank=1)
    supervisor = os.getpid()
    killer = At(1, lambda _: os.kill(supervisor, signal.SIGKILL))
    train(folder / "run", TWO, callbacks=[Pids(folder), hang, killer])


def test_ranks_do_not_outlive_a_killed_supervisor(tmp_path):
    runs.exit_status(runs.start_process(int))  # This starts the fork server.
    supervisor = runs.start_process(
        supervise_until_killed, tmp_path, forkserver._forkserver._forkserver_address
    )
    assert runs.exit_status(supervisor) == -signal.SIGKILL
    Pids(tmp_path).assert_ended(2)


class NoUpdate(lightning.Callback):
    def on_before_optimizer_step(self, trainer, *_):
        assert trainer.global_step < 2


def spoil_weight(module):
    module.model.decoder.final_layernorm.weight.data[0] = torch.nan


def spoil_gradient(module):
    module.model.decoder.final_layernorm.weight.register_hook(lambda gradient: gradient * torch.inf)


@pytest.mark.parametrize(
    ("spoiler", "overrides", "message"),
    [
        (At(3, spoil_weight), [], "Step 3 has a loss of nan"),
        (At(3, spoil_gradient, rank=1), [TWO], r"Step 3 has a loss of \d.* gradient norm of (nan|inf)"),
    ],
)
def test_a_non_finite_step_stops_every_rank_before_the_update(tmp_path, spoiler, overrides, message):
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path, *overrides, "checkpoint.every_n_steps=1", callbacks=[spoiler, NoUpdate()])
    assert saved_steps(tmp_path) == [1, 2] and len(metric_lines(tmp_path)) == 2
    assert not (tmp_path / "hf").exists()
