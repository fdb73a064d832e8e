import re
from pathlib import Path

import pytest

from nemo_lite import NemoLiteError
from nemo_lite.config.loss_options import packaged_losses
from nemo_lite.config.parse import unknown_key_message
from nemo_lite.config.schema import config_keys
from tests.settings import settings_for

PAGE = (Path(__file__).parents[2] / "docs/other-trainers.md").read_text()


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("learning_rate=1e-4", "Here: optim.lr"),
        ("+trainer.gradient_checkpointing=true", "Here: model.recompute=full"),
        ("data.packing=true", "data.padding_free"),
        ("optim.min_lr=1e-6", "Here: optim.min_lr_ratio"),
        ("peft=lora peft.lora_dropout=0.1", "Dropout and noise stay off"),
        ("peft=lora peft.r=8", "Here: peft.rank"),
        ("task=dpo +loss.loss_type=ipo", "loss=ipo"),
        ("simpo_gamma=1", "Did you mean loss.simpo_gamma"),
        ("model.name=gpt2", "Here: model.path"),
        ("task=orpo", "Here: task=dpo loss=orpo"),
    ],
)
def test_another_trainers_option_gets_ours_or_a_reason(command, said):
    with pytest.raises(NemoLiteError, match=said):
        settings_for(*command.split())


def test_every_option_in_the_manuals_tables_gets_an_answer():
    theirs = " ".join(line.rsplit("|", 2)[0] for line in PAGE.splitlines() if line.startswith("|"))
    names = set(re.findall(r"`([a-z][a-z_0-9]+)`", theirs)) - {"model"}  # Here, that is a config group.
    assert len(names) > 50
    assert [name for name in names if "docs/config.md" in unknown_key_message(name)] == []


def test_the_advice_names_only_keys_that_exist():
    ours = {*config_keys(), *(f"loss.{key}" for loss in packaged_losses().values() for key in loss)}
    advice = " ".join(line.rsplit("|", 2)[1] for line in PAGE.splitlines() if line.startswith("|"))
    assert not set(re.findall(r"\b[a-z]+\.[a-z_]+", advice)) - ours


@pytest.mark.parametrize("choice", ["task=orpo", "task=simpo", "task=cpo", "peft=qlora", "precision=fp16"])
def test_the_advice_for_a_choice_works(choice):
    with pytest.raises(NemoLiteError) as caught:
        settings_for(choice)
    advised = re.findall(r"[\w.]+=\w+", str(caught.value))
    assert advised and settings_for(*advised) != settings_for()
