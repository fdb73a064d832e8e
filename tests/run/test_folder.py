"""What a run writes, where it refuses to write, and a disk that is too small."""

import errno
import fcntl
import json
import math
import os
import resource
import shutil
import socket
import types

import pytest
import torch

from nemo_lite import NemoLiteError, cli
from nemo_lite.checkpoint.run_folder import RunFolder, dated_folder
from nemo_lite.commands import disk
from nemo_lite.commands.results import export
from nemo_lite.support import files
from tests.models import make_model, metric_lines
from tests.run.runs import At, Steps, assert_same_run, contents, saved_steps, train, unbroken, weights


def test_the_files_of_a_run():
    folder = unbroken()
    assert {"config.yaml", "run.json", "metrics.jsonl", "checkpoints", "hf"} <= set(os.listdir(folder))
    assert {"step", "loss", "grad_norm", "lr", "tokens_per_s"} <= set(metric_lines(folder)[0])
    assert saved_steps(folder) == [9]
    manifest, model = folder / "checkpoints/step-000009/nemo_lite.json", folder / "hf/model.safetensors"
    assert manifest.stat().st_mtime_ns <= model.stat().st_mtime_ns


@pytest.mark.parametrize("resume", ["null", "auto"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "holds another run") for name in ("config.yaml", "metrics.jsonl", "hf/model.safetensors")),
        ("run.json", "is not the record of a nemo_lite run"),
        ("loss.png", "loss.png exists"),
        ("adapter/adapter_model.safetensors", "adapter exists"),
    ],
)
def test_a_folder_of_something_else_is_left_untouched(tmp_path, resume, name, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path), os.listdir(tmp_path)
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path, f"resume={resume}")
    assert (contents(tmp_path), os.listdir(tmp_path)) == before


def test_a_finished_or_running_runs_folder_is_left_untouched(tmp_path):
    folder = shutil.copytree(unbroken(), tmp_path / "run")
    before = contents(folder)
    with pytest.raises(NemoLiteError, match=r"holds another run.*resume=auto"):
        train(folder)
    for locked in (folder, tmp_path / "starting"):
        with RunFolder(locked).locked(), pytest.raises(NemoLiteError, match="still going"):
            train(locked, "resume=auto", "trainer.max_steps=12")
    assert contents(folder) == before and not contents(tmp_path / "starting")


def test_without_flock_a_requeued_job_takes_its_own_lock_over(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def become(host, job, restarts):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)

    monkeypatch.setattr(fcntl, "flock", unsupported)
    become("node1", "7", "0")
    owner = tmp_path / ".lock-owner"
    with RunFolder(tmp_path).locked():
        left_by_a_kill = owner.read_text()
    assert not owner.exists()
    owner.write_text(left_by_a_kill)
    for other in [("node1", "7", "0"), ("node2", "7", "0"), ("node2", "8", "1")]:
        become(*other)
        with pytest.raises(NemoLiteError, match=f"remove {owner}"), RunFolder(tmp_path).locked():
            pass
    become("node2", "7", "1")
    with RunFolder(tmp_path).locked():
        assert "node2" in owner.read_text()
    owner.write_text(left_by_a_kill.replace(f":{os.getpid()},", f":{2**30},"))
    become("node1", "9", "0")
    with RunFolder(tmp_path).locked():
        assert f":{os.getpid()}," in owner.read_text()


def test_runs_that_start_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dated_folder("sft") as first, dated_folder("sft") as second, dated_folder("sft") as third:
        assert len({first, second, third}) == 3
    assert not os.listdir(tmp_path)


def test_an_output_dir_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NemoLiteError, match="cannot be written"):
        train(tmp_path / "file" / "run")


def test_too_little_disk_is_told_before_training(tmp_path, monkeypatch, capsys):
    model, checkpoint = (
        sum(len(data) for _, data in contents(unbroken() / part).values()) for part in ("hf", "checkpoints")
    )
    steps = Steps()
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=checkpoint))
    with pytest.raises(NemoLiteError, match="of disk free"):
        train(tmp_path, callbacks=[steps])
    assert not steps.rows
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=model + checkpoint))
    with pytest.raises(NemoLiteError, match="of disk free"):
        train(tmp_path, "trainer.max_steps=3", "checkpoint.every_n_steps=2")
    train(tmp_path, "trainer.max_steps=3")
    assert "each of up to 3 checkpoints" in capsys.readouterr().err


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("background", [False, True])
def test_one_ranks_full_disk_leaves_the_previous_checkpoint_whole(tmp_path, background):
    overrides = [
        "checkpoint.every_n_steps=3",
        "checkpoint.keep_last=1",
        f"checkpoint.background={background}",
    ]

    def fill(module):
        module.trainer.strategy.checkpoint_io.wait()
        limit_files_to(400_000)

    with pytest.raises(NemoLiteError, match=r"Could not write the checkpoint .*step-000006.*File too large"):
        train(tmp_path, *overrides, "trainer.devices=2", callbacks=[At(5, fill, rank=1)])
    assert saved_steps(tmp_path) == [3]
    train(tmp_path, "resume=auto", *overrides)
    assert_same_run(tmp_path, unbroken(), 1e-5)


def test_a_failed_export_keeps_the_training(tmp_path):
    model = make_model(tmp_path / "model")
    overrides = [f"model.path={model}", "peft=lora", "trainer.max_steps=2"]
    hide = At(2, lambda _: (model / "model.safetensors").rename(tmp_path / "hidden"))
    with pytest.raises(NemoLiteError, match=r"has no model.safetensors.*The last step is saved"):
        train(tmp_path / "run", *overrides, "trainer.devices=2", callbacks=[hide])
    assert not (tmp_path / "run" / "hf").exists()
    (tmp_path / "hidden").rename(model / "model.safetensors")
    steps = Steps()
    train(tmp_path / "run", "resume=auto", *overrides, callbacks=[steps])
    assert not steps.rows
    assert_same_run(tmp_path / "run", unbroken(*overrides), 1e-5)


def test_a_copied_run_that_goes_on_does_not_keep_its_older_adapter(tmp_path):
    folder = shutil.copytree(unbroken("trainer.max_steps=1", "peft=lora"), tmp_path / "run")
    older = weights(folder / "adapter")
    train(folder, "resume=auto", "trainer.max_steps=2", "peft=lora")
    assert (folder / "adapter").resolve() == folder / "hf/adapter"
    torch.testing.assert_close(weights(folder / "set_aside/adapter"), older, rtol=0, atol=0)


def test_a_sweep_leaves_a_users_own_plot(tmp_path, capsys):
    (tmp_path / "sweep.png").write_text("mine")
    assert cli.main(["train", "-m", "seed=1,2", f"output_dir={tmp_path}"]) == 1
    assert "is no sweep's" in capsys.readouterr().err and (tmp_path / "sweep.png").read_text() == "mine"


def test_of_two_exports_to_one_folder_only_the_first_succeeds(tmp_path, monkeypatch, capsys):
    first, second, out = unbroken(), unbroken("trainer.max_steps=1", "peft=lora"), tmp_path / "out"
    open_checkpoint, statuses = export.open_checkpoint, []

    def while_the_first_reads(path):
        if path == first:
            statuses.append(cli.main(["export", str(second), str(out)]))
        return open_checkpoint(path)

    monkeypatch.setattr(export, "open_checkpoint", while_the_first_reads)
    assert (cli.main(["export", str(first), str(out)]), statuses) == (0, [1])
    assert "is in use" in capsys.readouterr().err
    torch.testing.assert_close(weights(out), weights(first / "hf"), rtol=0, atol=0)
    with files.whole_folder(out) as draft:
        (draft / "first").touch()
        with pytest.raises(NemoLiteError, match="is in use"), files.whole_folder(out):
            pass
    assert os.listdir(tmp_path) == ["out"] and os.listdir(out) == ["first"]


def test_a_damaged_line_of_the_metrics_is_left_out(tmp_path):
    good = [{"step": 1, "loss": 2.5}, {"test_loss": math.inf}]
    damaged = [
        '{"step": "2", "loss": 1}',
        '{"step": 2.5}',
        '{"step": true}',
        '{"loss": null}',
        '{"loss": [1]}',
    ]
    damaged += ['{"step": 1' + "0" * 400 + "}", "[" * 100_000, '{"step": -1}', '{"step": 3, "lo']
    (tmp_path / "metrics.jsonl").write_bytes(
        "\n".join([*damaged, *map(json.dumps, good)]).encode() + b"\n\xff"
    )
    assert RunFolder(tmp_path).metric_lines() == good
