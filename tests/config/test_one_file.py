"""A run in one YAML file gives the settings of the same command line."""

from pathlib import Path

import pytest
from omegaconf import OmegaConf

from nemo_lite import NemoLiteError, load_config
from nemo_lite.cli import main
from nemo_lite.config.parse import parse
from nemo_lite.config.saved import as_yaml


def settings_for(*overrides):
    """The shared helper caches by the overrides, and here one name stands for many files."""
    return parse(load_config(overrides))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "command"),
    [
        (
            "task: dpo\nloss: ipo\nloss.beta: 0.2\noptim:\n  lr: 1e-5",
            "task=dpo loss=ipo loss.beta=0.2 optim.lr=1e-5",
        ),
        ("peft: {name: lora, rank: 8}\nmodel.path: a/b\noptim:", "peft=lora peft.rank=8 model.path=a/b"),
        (
            "experiment: dpo\ntrainer: {max_time: '00:01:00:00'}",
            "experiment=dpo +trainer.max_time=00:01:00:00",
        ),
        (
            "data: {train: [a b.csv, 007], columns: {label: é}}",
            "data.train=['a\x00b.csv',007] +data.columns.label=é",
        ),
        ("output_dir: 2026_01\ncache_dir: ${output_dir}", "output_dir=2026_01 cache_dir=2026_01"),
        ("logger: {name: wandb, project: p}", "logger=wandb logger.project=p"),
        ("logger: wandb\nlogger.name: mine", "logger=wandb logger.name=mine"),
        ("logger: {_target_: a.B, name: c}", "logger=none +logger._target_=a.B +logger.name=c"),
        ("task: dpo\nloss: {_target_: a.B}", "task=dpo loss=custom loss._target_=a.B"),
        ("callbacks: [early_stopping, lr_monitor]", "callbacks=[early_stopping,lr_monitor]"),
        *(
            (f"callbacks: {choice}", "callbacks=early_stopping callbacks.early_stopping.patience=1")
            for choice in ("{early_stopping: {patience: 1}}", "{name: early_stopping, patience: 1}")
        ),
        (
            "parallel: {tp: 2, all_reduce: {_target_: a.B}}",
            "parallel.tp=2 parallel.all_reduce={_target_:a.B}",
        ),
    ],
)
def test_a_file_means_what_the_command_line_does(text, command):
    Path("my.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert settings_for("my.yaml") == settings_for(*(word.replace("\x00", " ") for word in command.split()))


def test_the_command_line_wins_over_the_file():
    Path("my.yml").write_text("task: dpo\nloss: {name: ipo, beta: 0.3}\nseed: 1")
    assert settings_for("seed=2", "my.yml", "loss=hinge") == settings_for(
        "task=dpo", "loss=hinge", "loss.beta=0.3", "seed=2"
    )


@pytest.mark.parametrize(
    "way", ["my.yaml", "-cp my.yaml", "-cp . -cn my", "-cn my.yaml", "-cn my", "-cd . -cn my.yaml"]
)
def test_each_way_of_passing_it_works_and_so_does_a_saved_config(way, capfd):
    for text in ("task: kto", as_yaml(load_config(["task=kto"]))):
        Path("my.yaml").write_text(text)
        assert main(["train", *way.split(), "seed=3", "--cfg", "job"]) == 0
        assert OmegaConf.create(capfd.readouterr().out) == load_config(["task=kto", "seed=3"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "must hold lines of KEY: VALUE"),
        ("task=dpo", "must hold lines of KEY: VALUE"),
        ("seed: [1", r"my\.yaml.*line 1"),
        ("optim: {lr: 1}\noptim.lr: 2", "sets optim.lr twice"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("optim: {lrr: 1}", "Did you mean optim.lr"),
        ("peft: {rank: 8}", "belongs to peft=lora"),
        ("task: {name: dop}", "The choices are: distill, dpo"),
        ("model: Qwen/Qwen3-8B", "Did you mean model.path=Qwen/Qwen3-8B"),
        ("learning_rate: 1e-4", "Here: optim.lr"),
    ],
)
def test_a_mistake_in_it_is_named(text, said):
    Path("my.yaml").write_text(text)
    with pytest.raises(NemoLiteError, match=said):
        settings_for("my.yaml")
