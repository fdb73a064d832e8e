"""nemo_lite from a user's own project: an installed wheel, a script, and a Lightning Trainer."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from safetensors.torch import load_file, save_file

import nemo_lite
from tests.models import make_model, metric_lines, train, write_rows

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "tests/example_project"
ON_CPU = "trainer.accelerator=cpu"


def example_config(*overrides):
    return nemo_lite.load_config([ON_CPU, "experiment=mine", *overrides], EXAMPLE / "conf")


def written_losses(folder):
    return [float(line) for line in (folder / "losses.txt").read_text().split()]


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The example's experiment, through `nemo_lite.train` on one rank."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield nemo_lite.train(example_config(f"output_dir={tmp_path_factory.mktemp('expected')}")).output_dir


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "project")


@pytest.fixture
def own_trainer(tmp_path):
    def fit(config, ckpt_path=None, **arguments):
        module = nemo_lite.GPTModule.from_config(config)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            strategy=nemo_lite.MegatronStrategy.from_config(config),
            accelerator="cpu",
            max_steps=4,
            default_root_dir=tmp_path,
            **quiet | arguments,
        )
        trainer.fit(module, datamodule=nemo_lite.DataModule.from_config(config), ckpt_path=ckpt_path)
        return module

    yield fit
    if dist.is_initialized():
        dist.destroy_process_group()


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


SCRIPT = """
import json, sys
from importlib.metadata import entry_points
import nemo_lite

print("The script starts.")
given = ["experiment=mine", "trainer.accelerator=cpu"]
sys.argv = ["nemo-lite", "train", "--config-dir", "conf", *given, "output_dir=command"]
assert entry_points(group="console_scripts")["nemo-lite"].load()() == 0

class HandedOver(LossHistory):
    pass

given += ["loss._target_=__main__.ExponentialLoss", "callbacks.history._target_=__main__.LossHistory"]
for ranks in (1, 2):
    history = HandedOver()
    config = nemo_lite.load_config([*given, f"trainer.devices={ranks}", f"output_dir=out{ranks}"], "conf")
    nemo_lite.train(config, callbacks=[history])
    Path(f"history{ranks}.json").write_text(json.dumps(history.losses))
"""


def test_a_wheel_serves_the_command_and_a_script_without_a_main_guard(tmp_path, project, expected):
    """One process does both, as each takes seconds to start."""
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    # Outside the project, so that only the command itself can make my_parts importable.
    (tmp_path / "script.py").write_text((project / "my_parts.py").read_text() + SCRIPT)
    # With -S no .pth file is read, so the checkout's editable install cannot stand in for the wheel.
    path = os.pathsep.join([str(site), *(folder for folder in sys.path if folder.endswith("-packages"))])
    done = python("-S", tmp_path / "script.py", cwd=project, PYTHONPATH=path)
    assert f"{site}/nemo_lite/samples/pairs.jsonl" in done.stdout and done.stderr == ""
    assert done.stdout.count("The script starts.") == 1
    assert written_losses(project / "command") == written_losses(expected)
    for ranks in (1, 2):
        handed_back = json.loads((project / f"history{ranks}.json").read_text())
        assert handed_back == written_losses(project / f"out{ranks}")
        assert handed_back == pytest.approx(written_losses(expected), rel=1e-5)


def test_lightning_starts_two_ranks_of_an_own_trainer(project, expected):
    done = python("own_trainer.py", "2", "out", ON_CPU, "parallel.tp=2", cwd=project)
    assert written_losses(project / "out") == pytest.approx(written_losses(expected), rel=1e-5)
    assert weights(project / "out/hf").keys() == weights(expected / "hf").keys()
    assert "warn" not in done.stderr.lower() and "deprecated" not in done.stderr.lower()


def test_an_own_trainer_trains_exports_and_resumes(tmp_path, expected, own_trainer, recwarn):
    from my_parts import LossHistory

    config, whole, resumed = example_config(), LossHistory(), LossHistory()
    saving = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    own_trainer(config, callbacks=[whole, saving]).export_hf(tmp_path / "whole")
    assert [str(warning.message) for warning in recwarn] == []
    module = own_trainer(
        config, tmp_path / "saved/step=2.ckpt", callbacks=[resumed], enable_checkpointing=False
    )
    module.export_hf(tmp_path / "resumed")
    assert whole.losses == resumed.losses == written_losses(expected)
    for name in ("whole", "resumed"):
        torch.testing.assert_close(weights(tmp_path / name), weights(expected / "hf"), rtol=0, atol=0)


@pytest.mark.parametrize("refusal", ["loses 3 of its 5 rows", "look untrained"])
def test_rows_that_a_new_run_refuses_still_resume(tmp_path, own_trainer, monkeypatch, refusal):
    """Version 0.1 only warned of these rows, and `from_config` cannot know that a checkpoint will follow."""
    model = make_model(tmp_path / "model")
    tensors = weights(model)
    tensors["model.embed_tokens.weight"][71] = 0
    save_file(tensors, model / "model.safetensors")
    rows = [{"input_ids": list(range(70, 70 + length))} for length in (4, 5, 20, 21, 22)]
    overrides = [ON_CPU, f"model.path={model}", f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    overrides += ["data.max_length=10" if "loses" in refusal else "model.freeze=[*embed_tokens*]"]
    config = nemo_lite.load_config(overrides)
    with pytest.raises(nemo_lite.NemoLiteError, match=refusal):
        own_trainer(config, enable_checkpointing=False)

    saving = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    with monkeypatch.context() as old:
        old.setattr(nemo_lite.GPTModule, "on_train_start", nemo_lite.GPTModule.score_reference)
        own_trainer(config, callbacks=[saving]).export_hf(tmp_path / "whole")
    resumed = own_trainer(config, tmp_path / "saved/step=2.ckpt", enable_checkpointing=False)
    resumed.export_hf(tmp_path / "resumed")
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_validation_takes_only_a_checkpoint_of_the_same_adapters_and_base(tmp_path, own_trainer):
    lora = [ON_CPU, "peft=lora", "data.global_batch_size=2"]
    trained = own_trainer(nemo_lite.load_config(lora), enable_checkpointing=False, limit_val_batches=0)
    trained.trainer.save_checkpoint(tmp_path / "saved")

    def validate(*overrides):
        config = nemo_lite.load_config([*lora, *overrides])
        strategy = nemo_lite.MegatronStrategy.from_config(config)
        trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", logger=False, limit_val_batches=1)
        module, data = nemo_lite.GPTModule.from_config(config), nemo_lite.DataModule.from_config(config)
        return trainer.validate(module, datamodule=data, ckpt_path=tmp_path / "saved", verbose=False)

    assert validate("optim.lr=1") == validate()
    for override, named in {"peft.alpha=1": "peft.alpha", "seed=1": "another model"}.items():
        with pytest.raises(nemo_lite.NemoLiteError, match=f"do not fit this config: .*{named}"):
            validate(override)


def test_a_trainer_of_one_rank_does_not_pass_for_a_launcher_to_later_processes(own_trainer):
    own_trainer(nemo_lite.load_config([ON_CPU]), enable_checkpointing=False)
    assert not {"LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_PORT"} & os.environ.keys()


@pytest.mark.parametrize(
    "argument",
    [
        {"gradient_clip_val": 1.0},
        {"accumulate_grad_batches": 2},
        {"precision": "bf16-mixed"},
        {"limit_train_batches": 2},
    ],
)
def test_trainer_arguments_that_would_mean_something_else_are_refused(own_trainer, argument):
    with pytest.raises(nemo_lite.NemoLiteError, match=f"does not take the Trainer's {next(iter(argument))}"):
        own_trainer(nemo_lite.load_config([ON_CPU]), **argument)


def test_lightnings_callbacks_and_loggers_work_under_tp_and_pp(tmp_path, capfd):
    best = ModelCheckpoint(tmp_path / "best", "{step}", monitor="val_loss")
    stopping = EarlyStopping("val_loss", min_delta=100, patience=2)
    layout = ["trainer.devices=4", "parallel.tp=2", "parallel.pp=2"]
    steps = ["trainer.max_steps=9", "trainer.val_check_interval=1", "data.global_batch_size=8"]
    run = train(
        tmp_path / "run", *layout, *steps, "logger=csv", callbacks=[best, stopping, LearningRateMonitor()]
    )
    assert capfd.readouterr().err == ""
    assert run.metrics["step"] == 3 and stopping.wait_count == 2 and run.hf_dir.is_dir()
    assert best.best_model_score.item() == pytest.approx(run.metrics["val_loss"])
    assert (
        [Path(best.best_model_path)] == list((tmp_path / "best").iterdir()) == [tmp_path / "best/step=3.ckpt"]
    )

    (file,) = run.output_dir.glob("csv/*/metrics.csv")
    rows, lines = list(csv.DictReader(file.read_text().splitlines())), metric_lines(run.output_dir)
    assert [float(row["loss"]) for row in rows if row["loss"]] == pytest.approx(
        [line["loss"] for line in lines]
    )
    rate = next(name for name in rows[0] if name.startswith("lr-"))
    assert [float(row[rate]) for row in rows if row[rate]] == pytest.approx([line["lr"] for line in lines])


@pytest.mark.parametrize(("name", "steps"), [("early_stopping", 2), ("lr_monitor", 3)])
def test_the_packaged_callbacks(tmp_path, name, steps):
    hasty = ["callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=100"]
    options = hasty if name == "early_stopping" else []
    short = ["trainer.max_steps=3", "trainer.val_check_interval=1", "data.global_batch_size=4"]
    assert train(tmp_path, f"callbacks={name}", *options, *short, "logger=csv").metrics["step"] == steps
    assert ("lr-" in (tmp_path / "csv/version_0/metrics.csv").read_text()) == (name == "lr_monitor")


def test_the_manuals_group_builder_gives_the_same_losses(tmp_path, monkeypatch, expected):
    blocks = (ROOT / "docs/extending.md").read_text().split("```")
    source = next(block for block in blocks if block.startswith("python\n# my_groups.py"))
    (tmp_path / "my_groups.py").write_text(source.removeprefix("python"))
    monkeypatch.syspath_prepend(tmp_path)
    builder = "parallel.group_builder={_target_: my_groups.strided, _partial_: true}"
    nemo_lite.train(example_config("trainer.devices=4", "parallel.tp=2", builder, f"output_dir={tmp_path}"))
    assert written_losses(tmp_path) == pytest.approx(written_losses(expected), rel=1e-5)


def test_a_datamodule_of_another_config_is_refused(own_trainer):
    trainer = own_trainer(nemo_lite.load_config([ON_CPU]), enable_checkpointing=False).trainer
    other = nemo_lite.DataModule.from_config(nemo_lite.load_config(["data.global_batch_size=4"]))
    with pytest.raises(nemo_lite.NemoLiteError, match="same config"):
        trainer.fit(trainer.lightning_module, datamodule=other)


def test_fitting_again_with_more_steps_goes_on_in_the_schedule(own_trainer):
    config = nemo_lite.load_config([ON_CPU, "optim.schedule=linear", "optim.lr=1e-3"])
    trainer = own_trainer(config, enable_checkpointing=False).trainer
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(trainer.lightning_module, datamodule=trainer.datamodule)
    assert trainer.global_step == 5
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0
