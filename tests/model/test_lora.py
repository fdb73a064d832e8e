"""LoRA against PEFT."""

import peft
import pytest
import torch
import transformers

from nemo_lite import NemoLiteError
from tests.models import make_model, train, write_rows
from tests.parity import GradientRecorder
from tests.rows import make_rows

LORA = ("peft=lora", "peft.rank=4", "peft.alpha=6", "optim.lr=1e-2", "optim.schedule=constant")


def test_gradients_equal_pefts_from_the_same_factors(tmp_path):
    model, ids = make_model(tmp_path / "model", model_type="qwen2"), list(range(5, 25))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": ids[:1], "completion": ids[1:]}])
    recipe, recorder = [*LORA, f"model.path={model}", f"data.train={rows}"], GradientRecorder()
    after_two = train(tmp_path / "two", *recipe, "trainer.max_steps=2")
    train(tmp_path / "three", *recipe, "trainer.max_steps=3", callbacks=[recorder])

    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.PeftModel.from_pretrained(base, after_two.output_dir / "adapter", is_trainable=True)
    adapted(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad
        for name, parameter in adapted.named_parameters()
        if parameter.requires_grad
    }
    assert len(expected) == 2 * 7 * 2 and all(gradient.norm() > 1e-3 for gradient in expected.values())
    torch.testing.assert_close(recorder.gradients, expected)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("task", "overrides", "tied"),
    [
        ("sft", "peft.targets=[q_proj,down_proj]", False),
        ("sft", "peft.modules_to_save=[lm_head]", True),
        ("dpo", "peft.modules_to_save=[embed_tokens,lm_head] trainer.devices=2 parallel.tp=2", False),
        ("seq_cls", "", True),
    ],
)
def test_the_adapter_loads_in_peft_and_agrees_with_the_merged_export(task, overrides, tied, tmp_path):
    model = make_model(tmp_path / "model", tie_word_embeddings=tied)
    rows = write_rows(tmp_path / "rows.jsonl", make_rows(task))
    recipe = [*LORA, f"task={task}", f"model.path={model}", f"data.train={rows}", "trainer.max_steps=3"]
    result = train(tmp_path / "run", *recipe, *overrides.split())

    auto = (
        transformers.AutoModelForSequenceClassification
        if task == "seq_cls"
        else transformers.AutoModelForCausalLM
    )
    merged, ids = auto.from_pretrained(result.hf_dir), torch.arange(30)[None]
    base = auto.from_pretrained(model, config=merged.config)
    before = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, result.output_dir / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
    assert (merged(ids).logits - before).abs().max() > 0.1


def test_a_link_to_a_hub_snapshot_is_a_local_base(tmp_path):
    snapshot = make_model(tmp_path / "snapshots" / "abc123")
    (tmp_path / "link").symlink_to(snapshot)
    result = train(tmp_path / "run", *LORA, f"model.path={tmp_path}/link", "trainer.max_steps=1")
    assert peft.PeftConfig.from_pretrained(result.hf_dir / "adapter").base_model_name_or_path == str(snapshot)


@pytest.mark.parametrize(("rate", "is_lost"), [(1e-2, False), (1e-5, True)])
def test_an_update_that_the_merge_rounds_away_is_warned_of(tmp_path, capsys, rate, is_lost):
    model = f"model.path={make_model(tmp_path / 'model')}"
    train(tmp_path / "run", *LORA, model, "precision=bf16", "trainer.max_steps=2", f"optim.lr={rate}")
    assert ("merging it into bf16" in capsys.readouterr().err) == is_lost


def test_a_frozen_end_token_is_warned_of(tmp_path, capsys):
    recipe = [*LORA, f"model.path={make_model(tmp_path / 'model')}", "trainer.max_steps=1"]
    train(tmp_path / "frozen", *recipe)
    assert "token [260]" in capsys.readouterr().err
    train(tmp_path / "trained", *recipe, "peft.modules_to_save=[embed_tokens,lm_head]")
    assert "frozen" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("peft.targets=[qkv]", "choose one or more of q_proj"),
        ("peft.modules_to_save=[norm]", "it takes embed_tokens"),
        ("peft.modules_to_save=[score]", "does not have"),
        ("parallel.gtp=2", "does not work with parallel.gtp"),
    ],
)
def test_refusals(override, message, tmp_path):
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path, "peft=lora", override)
