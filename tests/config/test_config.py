import re
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from nemo_lite import NemoLiteError, load_config
from nemo_lite.config.conf_folder import CONF_DIR
from nemo_lite.config.instantiate import instantiate
from nemo_lite.config.parse import parse
from nemo_lite.config.saved import as_yaml
from nemo_lite.config.schema import config_keys
from tests.settings import settings_for

DOCS = Path(__file__).parents[2] / "docs"

# The interface that users' scripts rely on. Each line is one command.
PROMISED = [
    "task=dpo task.rpo_alpha=1.0 loss=ipo loss.beta=0.2",
    "task=seq_cls task.problem_type=regression model.reset_head=true",
    "model.path=a/b model.revision=v1 model.backend=te model.recompute=full",
    "data.train=[a] data.val=[b] data.test=[c] data.encoding=cp1252 data.max_length=8 data.overlong=error",
    "data.val_fraction=0.1 data.chat_template=t.jinja data.train_on=last_turn data.shuffle=false",
    "data.global_batch_size=3 data.padding_free=false data.micro_batch_size=2 data.pad_seq_length_to_mult=64",
    "data.micro_batch_tokens=99 data.columns={} data.chat_template_kwargs={} parallel.groups={}",
    "parallel.tp=2 parallel.cp=2 parallel.pp=2 parallel.gtp=2 parallel.sequence_parallel=false",
    "parallel.tp=2 parallel.all_reduce=custom parallel.group_builder=grid parallel.order=[cp,tp,gtp,dp,pp]",
    "parallel.tp=2 parallel.all_reduce={_target_:a.B} parallel.group_builder={_target_:a.b}",
    "precision=fp8 precision.scaling=delayed",
    "optim.lr=0.1 optim.betas=[0.8,0.9] optim.eps=0.1 optim.weight_decay=0.1 optim.clip_grad=2",
    "optim.schedule=linear optim.warmup_steps=0.1",
    "peft=lora peft.rank=2 peft.alpha=4 peft.targets=[q_proj] peft.modules_to_save=[lm_head]",
    "trainer.accelerator=cpu trainer.devices=2 trainer.num_nodes=2 trainer.max_steps=5 trainer.max_epochs=2",
    "trainer.val_check_interval=5 logger=none resume=auto seed=1 output_dir=out",
    "checkpoint.every_n_steps=5 checkpoint.every_minutes=1 checkpoint.keep_last=1",
    "checkpoint.monitor=val_loss",
]


@pytest.mark.parametrize("command", PROMISED)
def test_named_keys_are_set_without_a_plus(command):
    values = OmegaConf.create(settings_for(*command.split()).model_dump(mode="json"))
    for key, value in (override.split("=") for override in command.split()):
        if "." in key:
            assert OmegaConf.select(values, key) == OmegaConf.create(f"v: {value.replace(':', ': ')}").v


@pytest.mark.parametrize("plus", ["", "+", "++"])
@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("optim.lrr", "Did you mean optim.lr"),
        ("sed", "Did you mean seed"),
        ("nothing.at_all", "Unknown key nothing"),
        ("trainer.gradient_clip_val", "set optim.clip_grad"),
        ("task.rpo_alpha", "belongs to task=dpo"),
        ("peft.rank", "belongs to peft=lora"),
        ("loss.beta", "loss.beta"),
    ],
)
def test_unknown_keys_are_refused(plus, key, said):
    with pytest.raises(NemoLiteError, match=said):
        settings_for(f"{plus}{key}=1")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("task=dpo data.train_on=last_turn", "no effect on task=dpo"),
        ("model.reset_head=true", "no effect on task=sft"),
        ("task=kto loss=ipo", "is for task=dpo"),
        ("task=dpo loss=[ipo,hinge]", "only the last loss"),
        ("logger=[csv,tensorboard]", "only the last logger"),
        ("precision=[bf16,fp32]", "only the last precision"),
        ("logger=null", "The choices are: csv, none"),
        ("peft=false", "The choices are: lora, none"),
        ("precision=16", "The choices are: auto, bf16"),
        ("resume=auto", "needs an explicit output_dir"),
        ("checkpoint.keep_last=0 checkpoint.every_minutes=5", "no effect"),
        ("+trainer.limit_test_batches=2", "needs data.test"),
        ("+trainer.limit_val_batches=2 data.train=a", "needs validation rows"),
        ("+trainer.limit_val_batches=1.5", "cannot be 1.5: it should be a number of batches"),
        ("trainer.val_check_interval=2 data.train=a", "needs validation rows"),
        ("parallel.all_reduce=custom", "needs parallel.tp above 1"),
        ("checkpoint.keep_last=0 checkpoint.every_n_steps=5", "no effect"),
        ("data.val=a data.val_fraction=0.1", "not both"),
        ("data.columns.label=x", r"add it with \+data.columns.label"),
        ("trainer.max_time=00:01:00:00", r"add it with \+trainer.max_time"),
        ("callbacks=early_stopping data.train=a", "needs validation rows"),
        ("callbacks=early_stopping +trainer.limit_val_batches=0", "monitor=val_loss has no effect"),
        ("optim.lr=true", "should be a number"),
        ("optim.betas=[0.9]", r"optim.betas cannot be \[0.9\]: it should be a list of two numbers"),
        ("optim.betas=[0.9,1.5]", "optim.betas cannot be 1.5: it should be less than 1"),
        ("parallel.timeout_minutes=1e30", r"parallel.timeout_minutes cannot be 1e\+30"),
        ("task=reward model.reference=other", "no effect on task=reward"),
        ("optim.decay_steps=5", "no effect without optim.schedule=wsd"),
        ("optim.schedule=constant optim.min_lr_ratio=0.1", "never decays"),
        ("checkpoint.keep_last=0 checkpoint.every_n_epochs=1", "no effect"),
        ("trainer.val_check_interval=1.5", "a number of steps, or a share"),
        ("model.quantize=nf4 peft=lora precision=fp8", "does not work with precision=fp8"),
        ("model.backend=transformers precision=fp8", "not model.backend=transformers"),
        ("config_version=2", "newer nemo_lite"),
    ],
)
def test_ignored_and_impossible_options_are_refused(command, said):
    with pytest.raises(NemoLiteError, match=said):
        settings_for(*command.split())


@pytest.mark.parametrize("name", ["20261225_2140", "1.10", "12e4567", "+1", "007", "42", "2026-12-25", "."])
def test_a_name_that_looks_like_a_number_is_kept_as_written(name):
    overrides = ["output_dir={}", "model.revision={}", "data.train=[a,{}]", "+data.columns.label={}"]
    settings = settings_for("model.path=a/b", *(override.format(name) for override in overrides))
    assert settings.output_dir == settings.model.revision == settings.data.columns["label"] == name
    assert settings.data.train == ["a", name]


def test_a_share_of_batches_and_a_count_stay_apart():
    limits = [settings_for(f"+trainer.limit_val_batches={n}").trainer.limit_val_batches for n in ("1", "1.0")]
    assert list(map(type, limits)) == [int, float]
    every = [settings_for(f"trainer.val_check_interval={n}").trainer for n in ("1", "1.0", "2.0")]
    assert [type(each.val_check_interval) for each in every] == [int, float, int]


def test_the_rate_follows_the_task_and_peft():
    commands = ["task=sft", "task=dpo", "task=kto", "peft=lora"]
    assert [settings_for("model.path=a/b", each).optim.lr for each in commands] == [2e-5, 1e-6, 1e-6, 2e-4]


@pytest.mark.parametrize(
    ("file", "said"),
    [("config.yaml", "same name"), ("loss/ipo.yaml", "same name"), ("experiment/mine.yml", "only .yaml")],
)
def test_a_users_file_that_hydra_would_pass_over_is_refused(tmp_path, file, said):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("seed: 1")
    with pytest.raises(NemoLiteError, match=said):
        load_config([], tmp_path)


def test_a_users_folder_is_used_or_warned_of(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nseed: 1\n")
    (tmp_path / "experiment/broken.yaml").write_text("seed: [1\n")
    assert load_config(["experiment=mine"], tmp_path).seed == 1 and not capsys.readouterr().err
    assert load_config([], tmp_path).seed == 42 and "uses no file of" in capsys.readouterr().err
    with pytest.raises(NemoLiteError, match=r"broken\.yaml"):
        load_config(["experiment=broken"], tmp_path)
    (tmp_path / "experiment/windows.yaml").write_text("seed: 1  # café\n", "cp1252")
    with pytest.raises(NemoLiteError, match=r"not UTF-8 text, at .*caf"):
        load_config(["experiment=windows"], tmp_path)


def test_it_composes_inside_a_callers_hydra_app():
    with hydra.initialize(version_base=None):
        assert parse(load_config(["task=kto", "output_dir=runs/${now:%Y}"])).output_dir.startswith("runs/2")


@pytest.mark.parametrize("text", ["${seed}", "${ open", r"a\${b}", "a\\"])
def test_resolved_text_is_not_resolved_again(monkeypatch, text):
    monkeypatch.setenv("SOME_TEXT", text)
    saved = OmegaConf.create(as_yaml(load_config(["+data.chat_template_kwargs.a=${oc.env:SOME_TEXT}"])))
    options = parse(saved).data.chat_template_kwargs
    assert instantiate("key", {"_target_": "builtins.dict", **options}) == {"a": text}


def test_the_reference_lists_every_key_and_choice():
    written = set(
        re.findall(r"`([^`\n]+)`", (DOCS / "config.md").read_text() + (DOCS / "examples.md").read_text())
    )
    keys = {key for key in config_keys() if not key.endswith(".name")}
    groups = ("task", "precision", "peft", "logger", "callbacks", "experiment")
    choices = {file.stem for group in groups for file in CONF_DIR.glob(f"{group}/*.yaml")}
    assert not (keys | choices) - written
