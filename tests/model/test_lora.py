"""LoRA against PEFT."""

import peft
import pytest
import torch
import transformers

from nemo_lite import NemoLiteError, cli
from nemo_lite.hf.export import merge_loses_update
from tests.model.test_adapters import load, source_of, train_on_ids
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


@pytest.mark.parametrize(("rate", "dtype"), [(1e-2, torch.bfloat16), (1e-5, torch.float32)])
def test_the_merged_model_keeps_a_small_update(tmp_path, rate, dtype):
    base = make_model(tmp_path / "model")
    load(base).bfloat16().save_pretrained(base)
    run = train_on_ids(tmp_path / "run", base, "peft=lora", "precision=bf16", f"optim.lr={rate}")
    exact = peft.PeftModel.from_pretrained(load(base).float(), run.hf_dir / "adapter").merge_and_unload()
    for folder in run.hf_dir, run.hf_dir / "adapter":
        assert merge_loses_update(source_of(folder), torch.bfloat16) == (dtype == torch.float32)
    for name, path in {"of_run": run.output_dir, "of_adapter": run.hf_dir / "adapter"}.items():
        assert cli.main(["export", str(path), str(tmp_path / name)]) == 0
    for folder in run.hf_dir, tmp_path / "of_run", tmp_path / "of_adapter":
        assert load(folder).dtype == dtype
        torch.testing.assert_close(
            load(folder).state_dict(),
            exact.to(dtype).state_dict(),
            atol=1e-8,
            rtol=4 * torch.finfo(dtype).eps,
        )
    assert (
        cli.main(["export", str(run.hf_dir / "adapter"), str(tmp_path / "given"), "--dtype", "bfloat16"]) == 0
    )
    assert load(tmp_path / "given").dtype == torch.bfloat16


def test_lora_learns_an_end_token_that_the_base_never_saw(tmp_path):
    """Its row is that of another unused token, so with a frozen head no model could tell the two apart."""
    base = make_model(tmp_path / "model", tie_word_embeddings=False)
    model, end = load(base), 260
    model.lm_head.weight.data[[end - 1, end]] = 0
    model.save_pretrained(base)
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
    run = train(tmp_path / "run", *LORA, f"model.path={base}", f"data.train={rows}", "trainer.max_steps=20")
    tokenizer, exported = transformers.AutoTokenizer.from_pretrained(run.hf_dir), load(run.hf_dir)
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
    for served in exported, peft.AutoPeftModelForCausalLM.from_pretrained(run.hf_dir / "adapter"):
        assert served.generate(**prompt, max_new_tokens=2)[0, -2:].tolist() == [ord("A"), end]
    assert (exported.lm_head.weight != model.lm_head.weight).any(1).nonzero().tolist() == [[end]]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("peft.targets=[qkv]", "choose one or more of q_proj"),
        ("peft.modules_to_save=[norm]", "it takes embed_tokens"),
        ("peft.modules_to_save=[score]", "does not have"),
    ],
)
def test_refusals(override, message, tmp_path):
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path, "peft=lora", override)
