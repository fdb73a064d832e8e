import json
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from safetensors.torch import load_file

from nemo_lite import load_config
from nemo_lite.commands import supervisor
from nemo_lite.commands.results.plot import save_plot
from nemo_lite.config.conf_folder import CONF_DIR
from tests.models import make_model, metric_lines, write_rows
from tests.rows import make_rows

ROOT = Path(__file__).parents[2]
EXPERIMENTS = sorted(CONF_DIR.glob("experiment/*.yaml"))
SHORT = ("trainer.accelerator=cpu", "trainer.max_steps=2", "data.global_batch_size=4", "logger=none")


def losses(folder):
    return [line["loss"] for line in metric_lines(Path(folder))]


def same_weights(one, other):
    one, other = (load_file(Path(folder) / "model.safetensors") for folder in (one, other))
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)


def test_with_no_arguments_the_loss_falls_and_only_the_runs_folder_appears(
    cli, tmp_path, recwarn, monkeypatch
):
    monkeypatch.setattr(supervisor, "save_plot", save_plot)
    status, out, err = cli("train", "trainer.accelerator=cpu")
    (folder,) = tmp_path.glob("runs/sft-*")
    assert (status, err, [str(warning.message) for warning in recwarn]) == (0, "", [])
    assert losses(folder)[-1] < 0.8 * losses(folder)[0]
    assert f"runs/{folder.name}/hf" in out
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert not [*tmp_path.rglob(".hydra"), *tmp_path.rglob("*.log")]
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert OmegaConf.load(folder / "tensorboard/hparams.yaml").data.global_batch_size == 32


@pytest.mark.parametrize(
    ("script", "argument", "status", "said"),
    [
        ("recipes/train.py", "--help", 0, "task=distill, dpo, grpo, kto, reward, seq_cls, sft"),
        ("recipes/train.py", "+optim.lrr=1", 1, "Did you mean optim.lr?"),
        ("recipes/predict.py", "data.test=rows.csv", 1, "Set model.path"),
        ("tools/plan.py", "parallel.tp=0", 1, "parallel.tp cannot be 0"),
        ("tools/verify.py", "--help", 0, "--shrink"),
        ("tools/export.py", "--help", 0, "--base-model"),
    ],
)
def test_help_and_mistakes_do_not_wait_for_torch(tmp_path, script, argument, status, said):
    probe = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules)); "
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", probe, ROOT / script, argument]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, "False")
    assert said in done.stdout + done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("tarin", "invalid choice: 'tarin'"),
        ("train --shrink", "Unrecognized arguments: --shrink"),
        ("train task=dop", "The choices are: distill, dpo, grpo, kto"),
        ("train task", "task is not of the form KEY=VALUE"),
        ("train data.train=[é.csv,b.csv]", "quotes that the shell keeps"),
        ("train -m data.train=é.csv,b.csv", "quotes that the shell keeps"),
        ("train model.path=", "model.path cannot be '': it should be a name, or null"),
        ("train output_dir= resume=auto", "output_dir cannot be ''"),
        ("train +trainer.max_time={hour:1}", "'hours'"),
        ("train callbacks=early_stopping callbacks.early_stopping.monitor=val_los", "is not a metric"),
        ("train lr=1", "Did you mean optim.lr?"),
        ("train model=Qwen/Qwen3-8B", "Did you mean model.path=Qwen/Qwen3-8B?"),
        ("train data=rows.csv", "Did you mean data.train=rows.csv?"),
        ("train sweep_metric=val_los", "is not a metric of this run"),
        ("train sweep_metric=test_loss", "is not a metric of this run"),
        ("train sweep_metric=val_loss data.val_fraction=0", "is not a metric of this run"),
        ("train optim.lr=1,2", "--multirun"),
        ("train seed=${nothing}", "nothing"),
        ("train --config-dir nowhere", "nowhere does not exist"),
        ("train --config-path nowhere", "There is no config"),
        ("train --config-name nothing", "There is no config 'nothing'"),
        ("train nothing.yaml", "There is no config nothing.yaml"),
        ("train --config my.yaml", "by its path alone"),
        ("train --learning_rate 1e-4", "Here: optim.lr"),
        ("train generate.max_new_tokens=9", "the run generates nothing without rewards"),
        ("chat nowhere/at/all optim.lr=1", "no use for optim.lr"),
        ("compare nowhere", "nowhere is not a run's folder"),
        ("train --resolve", "go with --cfg"),
        ("train hydra.run.dir=here", "only to output_dir"),
        ("train -m task=dpo loss=[ipo,hinge],ipo", "loss=mix"),
        ("train -m optim.lrr=1,2", "Did you mean optim.lr?"),
        ("train data.train=nothing.jsonl", "nothing.jsonl"),
        ("predict -m", "Unrecognized arguments: -m"),
        ("plan --gpu-memory nan", "not a number of GiB"),
        ("export nowhere out", "There is no checkpoint folder nowhere"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, tmp_path, arguments, said):
    status, _, err = cli(*arguments.split())
    assert status == 1 and err.startswith("Error: ") and err.count("\n") == 1 and said in err
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_a_plain_error(cli, tmp_path):
    (tmp_path / "file").touch()
    status, _, err = cli("train", *SHORT, "output_dir=file/run")
    assert status == 1 and err.startswith("Error: ") and "file/run" in err


@pytest.mark.parametrize("name", ["données (2)", "a[1]", "lr=3", "l'été & co", "数据"])
def test_a_path_needs_no_quotes_for_hydra(name):
    assert load_config([f"model.path={name}"]).model.path == name


def test_nor_does_it_in_a_sweep(cli):
    name = "données (2) a[1] lr=3 l'été & co 数据"
    write_rows(Path(f"{name}.jsonl"), make_rows("sft"))
    assert cli("train", "-m", *SHORT, f"data.train={name}.jsonl", f"output_dir={name}", "seed=1,2")[0] == 0
    assert len(losses(f"{name}/seed-2")) == 2


@pytest.mark.parametrize("override", ["max_time=5", "profiler=fast"])
def test_a_value_that_lightning_refuses_is_a_plain_error(cli, override):
    status, _, err = cli("train", *SHORT, f"+trainer.{override}")
    assert status == 1 and err.startswith("Error: Lightning refuses") and err.count("\n") == 1


def test_cfg_prints_the_config_and_runs_nothing(cli, tmp_path):
    status, out, _ = cli("train", "task=dpo", "--cfg", "job", "model.path=a/b", "--resolve", "-p", "optim")
    assert status == 0 and OmegaConf.create(out).lr == 1e-6
    assert not list(tmp_path.iterdir())


def test_a_saved_config_reruns_with_values_but_not_groups(cli, tmp_path):
    assert cli("train", *SHORT, "task=dpo", "loss=ipo", "output_dir=first")[0] == 0
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "first").rglob("*")}
    rerun = ("train", "--config-path", "first", "--config-name", "config")
    assert "holds another run" in cli(*rerun)[2]
    assert "holds another run" in cli(*rerun, "-m", "seed=1,2")[2]
    for group in ("loss=hinge", "+experiment=dpo", "logger=none"):
        assert "a saved config has no groups" in cli(*rerun, group, "output_dir=second")[2]
    assert cli(*rerun, "output_dir=second")[0] == cli(*rerun, "output_dir=third", "loss.beta=0.5")[0] == 0
    assert losses("first") == losses("second") != losses("third")
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "first").rglob("*")}
    assert {path.name for path in tmp_path.iterdir()} == {"first", "second", "third"}


def test_text_that_looks_like_an_interpolation_stays_text(cli):
    callback = {"_target_": "tests.cli.parts.WriteRate", "folder": "${output_dir}"}
    given = [f"+callbacks.rate.{key}={value}" for key, value in callback.items()]
    note = r"+callbacks.rate.note=' \${seed} \${ open'"
    assert cli("train", *SHORT, *given, note, "logger=csv", "output_dir=first")[0] == 0
    assert cli("train", "-cp", "first", "output_dir=second")[0] == 0
    for folder in (Path("first"), Path("second")):
        assert (folder / "rank0.txt").read_text() == "0.003 ${seed} ${ open"
        assert OmegaConf.load(folder / "csv/version_0/hparams.yaml").callbacks.rate.note == " ${seed} ${ open"


def test_ctrl_c_is_quiet(cli):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    stop = "+callbacks.stop={_target_:tests.cli.parts.SignalAt,step:2,name:SIGINT}"
    try:
        status, _, err = cli("train", *SHORT, stop)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (status, err) == (130, "")


@pytest.mark.parametrize("name", [file.stem for file in EXPERIMENTS if "model" not in OmegaConf.load(file)])
def test_every_experiment_for_any_model_trains(cli, name):
    assert f"# nemo-lite train experiment={name} " in (CONF_DIR / f"experiment/{name}.yaml").read_text()
    status, _, err = cli("train", *SHORT, f"experiment={name}", "output_dir=run")
    saved = OmegaConf.load("run/config.yaml")
    assert (status, err, len(losses("run"))) == (0, "", 2)
    assert name == saved.task.name + "_lora" * (saved.peft.name == "lora")


def test_export_equals_the_runs_own_and_overwrites_nothing(cli):
    assert cli("train", *SHORT, "checkpoint.every_n_steps=1", "output_dir=run")[0] == 0
    Path("last").mkdir()
    assert (
        cli("export", "run", "last")[0] == cli("export", "run/checkpoints/step-000001", "deep/first")[0] == 0
    )
    assert same_weights("last", "run/hf") and not same_weights("deep/first", "run/hf")
    assert "exists already" in cli("export", "run", "deep/first")[2]
    assert "--base-model is for LoRA" in cli("export", "run", "other", "--base-model", "last")[2]
    assert not same_weights("deep/first", "run/hf") and not Path("other").exists()

    # Naming the wrong part of a run gets advice.
    assert "nemo-lite export" in cli("train", "model.path=run/checkpoints/step-000002")[2]
    assert "holds another run" in cli("train", "run/config.yaml")[2]


def test_export_finds_a_moved_base_model(cli, tmp_path):
    base = make_model(tmp_path / "base")
    assert cli("train", *SHORT, "peft=lora", "model.path=base", "output_dir=run")[0] == 0
    base.rename("moved")
    assert cli("export", "run", "out")[0] == 1
    assert cli("export", "run", "out", "--base-model", "moved")[0] == 0
    assert same_weights("out", "run/hf")
    assert (
        "moved" in json.loads(Path("out/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    )


def test_plan_verify_and_bench_get_their_arguments(cli, monkeypatch):
    calls = []

    def main(first, **options):
        calls.append((first if isinstance(first, list) else first.task.name, options))
        return options.get("shrink")

    for name in ("commands.plan", "commands.verify", "bench"):
        monkeypatch.setitem(sys.modules, f"nemo_lite.{name}", types.SimpleNamespace(main=main))
    commands = ["plan --gpu-memory 80 task=kto", "verify task=dpo --shrink", "verify", "bench --any x"]
    assert [cli(*command.split())[0] for command in commands] == [0, 0, 1, 0]
    assert calls == [
        ("kto", {"gpu_memory": 80.0}),
        ("dpo", {"shrink": True}),
        ("sft", {"shrink": False}),
        (["--any", "x"], {}),
    ]
