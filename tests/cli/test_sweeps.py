import json
import math
import re
from pathlib import Path

import pytest
import wandb
from hydra._internal.hydra import Hydra
from wandb.proto import wandb_internal_pb2

from nemo_lite import load_config
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.results.plot import save_plot
from nemo_lite.commands.sweep import folder_name
from nemo_lite.config.parse import parse
from tests.models import metric_lines, train, write_rows
from tests.rows import TASKS, make_rows

SWEEP = (
    "train",
    "-m",
    "trainer.accelerator=cpu",
    "trainer.max_steps=2",
    "data.global_batch_size=4",
    "logger=none",
)
RATE = "+callbacks.rate={_target_:tests.cli.parts.WriteRate,folder:${output_dir}}"


@pytest.fixture
def returned(monkeypatch):
    """What Hydra's sweeper gets from the jobs."""
    values, sweep = [], Hydra.multirun

    def recording(*arguments):
        values.extend(job.return_value for batch in sweep(*arguments) for job in batch)

    monkeypatch.setattr(Hydra, "multirun", recording)
    return values


def test_every_rank_of_a_job_has_its_values_and_the_ranks_may_change(cli, tmp_path, returned):
    status, out, err = cli(*SWEEP, "optim.lr=1e-5,2e-5", "trainer.devices=2,1", "logger=tensorboard", RATE)
    (root,) = tmp_path.glob("runs/sweep-*")
    assert (status, err) == (0, "")
    jobs = [(rate, ranks) for rate in ("1e-05", "2e-05") for ranks in (2, 1)]
    folders = [root / f"optim.lr-{rate}_trainer.devices-{ranks}" for rate, ranks in jobs]
    assert set(root.iterdir()) == {*folders, root / "sweep.png"} and list(tmp_path.iterdir()) == [root.parent]
    for (rate, ranks), folder, value in zip(jobs, folders, returned, strict=True):
        assert [file.read_text() for file in folder.glob("rank*.txt")] == [rate] * ranks
        assert value == metric_lines(folder, "val_loss")[-1]["val_loss"]
        assert re.search(
            rf"optim.lr={rate} trainer.devices={ranks} +2 +val_loss {value:.4g} .*{folder.name}", out
        )


def test_the_task_and_the_layout_may_change(cli, returned):
    assert cli(*SWEEP, "task=sft,reward", "parallel.tp=1,2", "trainer.devices=2", "output_dir=s")[0] == 0
    assert returned[::2] == pytest.approx(returned[1::2], rel=1e-5) and returned[0] > 3 * returned[2]


def test_a_failed_job_loses_no_other_and_resume_repeats_the_sweep(cli, returned):
    classes = "loss._target_=tests.cli.parts.BrokenLoss,no.Such,nemo_lite.losses.HingeLoss"
    command = (*SWEEP, "task=dpo", classes, "output_dir=s", "resume=auto", "sweep_metric=grad_norm")
    status, out, err = cli(*command)
    folder = Path("s/loss._target_-nemo_lite.losses.HingeLoss")
    assert status == 1 and out.count("failed") == 2 and "ZeroDivisionError" in err and "no.Such" in err
    assert [math.isnan(value) for value in returned] == [True, True, False]
    assert returned[2] == metric_lines(folder)[-1]["grad_norm"]

    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.name != ".lock"}
    assert "is finished already" in cli(*command)[1] and returned[5] == returned[2]
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_the_metric_is_the_loss_without_validation_and_a_wrong_one_is_named(cli, returned):
    assert cli(*SWEEP, "seed=1,1", "data.val_fraction=0", "output_dir=s", "resume=auto")[0] == 0
    assert returned == [metric_lines(Path("s/seed-1"))[-1]["loss"]] * 2
    status, _, err = cli(*SWEEP, "seed=1,2", "output_dir=early", "sweep_metric=f1")
    assert status == 1 and "sweep_metric=f1 is not a metric" in err and not Path("early").exists()
    status, _, err = cli(*SWEEP, "task=seq_cls", "sweep_metric=mse")  # only the labels rule it out
    assert status == 1 and "sweep_metric=mse is not one of its metrics" in err


@pytest.mark.parametrize(
    ("task", "labels"),
    [*((task, None) for task in TASKS), ("seq_cls", [0.5, 1.5]), ("seq_cls", [["a"], ["a", "b"]])],
)
def test_every_logged_metric_may_be_the_sweeps(tmp_path, task, labels):
    rows = make_rows(task, count=8)
    if labels:
        rows = [row | {"label": labels[index % 2]} for index, row in enumerate(rows)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    overrides = [f"task={task}", *(f"data.{split}={file}" for split in ("train", "val", "test"))]
    config = load_config(overrides)
    for name in train(tmp_path / "run", *overrides, "trainer.max_steps=1").metrics:
        config.sweep_metric = name
        assert parse(config).sweep_metric == name


def test_an_experiment_can_hold_the_sweep(cli, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    sweep = "# @package _global_\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      seed: range(1,3)\n"
    (tmp_path / "conf/experiment/seeds.yaml").write_text(sweep)
    assert cli("train", *SWEEP[2:], "-cd", "conf", "experiment=seeds", "output_dir=s")[::2] == (0, "")
    assert {path.name for path in Path("s").iterdir()} == {"seed-1", "seed-2", "sweep.png"}


@pytest.mark.parametrize(
    "launcher",
    [{"RANK": "0", "WORLD_SIZE": "2"}, {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}],
)
def test_a_sweep_under_a_launcher_is_refused(cli, monkeypatch, launcher):
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    status, _, err = cli(*SWEEP, "seed=1,2")
    assert status == 1 and "cannot run under torchrun or srun" in err


def test_folder_names_are_safe_distinct_and_stable():
    values = ["a/b", "a-b", "a b", "../../a", "'[red]x'", "${seed}", "é", "è", "x" * 300, "x" * 301]
    names = [folder_name([f"model.path={value}", "+seed=1"]) for value in values]
    assert len(set(names)) == len(values) and max(map(len, names)) < 200
    assert all(load_config([f"model.path={name}"]).model.path == name and "/" not in name for name in names)
    assert names[0] == folder_name(["+seed=1", "model.path=a/b"])


def test_markup_in_a_label_stays_text(cli, tmp_path, recwarn):
    notes = r"+callbacks.rate.note='[/red]$\nosuch$','日本'"
    status, out, err = cli(*SWEEP, RATE, notes, "output_dir=s")
    assert (status, err, len(recwarn)) == (0, "", 0)
    assert out.count(r"[/red]$\nosuch$") == 2 and Path("s/sweep.png").exists()


def test_a_long_run_is_plotted(tmp_path):
    lines = [json.dumps({"step": step, "loss": 1 / step}) for step in range(1, 2000)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    save_plot(tmp_path / "loss.png", {"": RunFolder(tmp_path)})
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def wandb_parts(folder):
    """Each offline part of a job's W&B run: its id, training steps, config and exit codes."""
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        content, position, pending, records = file.read_bytes(), 7, b"", []
        while position < len(content):  # LevelDB's log format: blocks of 32 KiB, headers of 7 bytes
            if (left := -position % 32768) and left < 7:
                position += left
            length, kind = (
                int.from_bytes(content[position + 4 : position + 6], "little"),
                content[position + 6],
            )
            pending += content[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4):  # a whole record, or its last piece
                records.append(wandb_internal_pb2.Record.FromString(pending))
                pending = b""
        rows = [{(i.key or i.nested_key[0]): i.value_json for i in record.history.item} for record in records]
        yield {
            "id": next(record.run.run_id for record in records if record.HasField("run")),
            "steps": [int(float(row["trainer/global_step"])) for row in rows if "loss" in row],
            "seed": [i.value_json for record in records for i in record.config.update if i.key == "seed"],
            "exits": [record.exit.exit_code for record in records if record.HasField("exit")],
        }


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_ends_the_sweep_and_each_job_keeps_one_wandb_run(cli, tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    command = (*SWEEP, "trainer.max_steps=3", "seed=1,2", "logger=wandb", "logger.offline=true")
    command += (f"trainer.devices={ranks}", "output_dir=s", "resume=auto")
    status, out, err = cli(
        *command, "+callbacks.stop={_target_:tests.cli.parts.SignalAt,step:2,name:SIGTERM}"
    )
    assert status == 143 and "SIGTERM stopped the run after step 2" in err
    assert "stopped" in out and not Path("s/seed-2").exists()

    status, _, err = cli(*command)
    assert status == 0 and "WARNING" not in err
    first, second = (RunFolder(Path(f"s/seed-{seed}")) for seed in (1, 2))
    assert first.record().id != second.record().id
    assert list(wandb_parts(first.path)) == [
        {"id": first.record().id, "steps": [1, 2], "seed": ["1"], "exits": [1]},
        {"id": first.record().id, "steps": [3], "seed": ["1"], "exits": [0]},
    ]
    assert list(wandb_parts(second.path)) == [
        {"id": second.record().id, "steps": [1, 2, 3], "seed": ["2"], "exits": [0]}
    ]


def test_wandb_without_a_login_gets_a_plain_message(cli, monkeypatch):
    def refuse(**_):
        raise wandb.errors.UsageError("No API key.")

    monkeypatch.setattr(wandb, "init", refuse)
    status, _, err = cli("train", *SWEEP[2:], "logger=wandb")
    assert status == 1 and err.count("\n") == 1 and "No API key." in err and "logger.offline=true" in err
