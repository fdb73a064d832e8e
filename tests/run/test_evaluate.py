"""`evaluate` gives the metrics that a training run's test gave, and transformers' loss."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_lite import NemoLiteError, load_config
from nemo_lite.commands.supervisor import evaluate, predict
from nemo_lite.engine import trained_model
from nemo_lite.hf.reference import REFERENCE_FILE
from tests.any_model.families import make_family
from tests.data.tokens.helpers import edit_json
from tests.models import make_model, train, write_rows
from tests.rows import make_rows
from tests.settings import settings_for


def evaluated(out, *overrides):
    evaluate(load_config(["trainer.accelerator=cpu", f"output_dir={out}", *overrides]))
    assert {path.name for path in out.glob("[!.]*")} == {"config.yaml", "metrics.jsonl"}
    return json.loads((out / "metrics.jsonl").read_text())


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "reward", "seq_cls"])
def test_it_repeats_the_test_of_the_run_that_trained_the_model(tmp_path, task):
    base, rows = make_model(tmp_path / "base"), write_rows(tmp_path / "rows.jsonl", make_rows(task))
    common = [f"task={task}", f"data.test={rows}", "data.global_batch_size=4"]
    steps = ["trainer.max_steps=2", "optim.lr=1e-3", "checkpoint.keep_last=0"]
    result = train(tmp_path / "run", *common, f"model.path={base}", f"data.train={rows}", *steps)
    options = {"dpo": [f"model.reference={base}", "trainer.devices=2", "parallel.tp=2"]}
    metrics = evaluated(tmp_path / "out", *common, f"model.path={result.hf_dir}", *options.get(task, []))
    expected = {name: value for name, value in result.metrics.items() if name.startswith("test_")}
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_the_loss_and_the_token_accuracy_are_those_of_transformers(tmp_path):
    folder = make_model(tmp_path / "model")
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), [5]
    for place in range(9):  # Every third token is the model's first choice, and the others its last.
        logits = model(torch.tensor([ids])).logits[0, -1]
        ids.append(int(logits.argmin() if place % 3 else logits.argmax()))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": ids[:1], "completion": ids[1:]}])
    metrics = evaluated(tmp_path / "out", f"model.path={folder}", f"data.test={rows}")
    loss = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    assert (metrics["test_loss"], metrics["test_token_accuracy"]) == pytest.approx((loss, 1 / 3), rel=1e-5)


def test_flags_that_training_left_in_the_config_change_no_loss(tmp_path):
    folder, ids = make_family(tmp_path / "model", "olmoe"), torch.arange(70, 80)[None]
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
    edit_json(folder / "config.json", return_dict=False, output_router_logits=True, attention_dropout=0.5)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids[0].tolist()}])
    metrics = evaluated(tmp_path / "out", f"model.path={folder}", f"data.test={rows}")
    assert metrics["test_loss"] == pytest.approx(loss, rel=1e-5)


def test_an_export_knows_its_reference_and_its_template_options(tmp_path, monkeypatch):
    """The run's reference had its new token and its NF4 base, and the run named it by a relative path."""
    monkeypatch.chdir(tmp_path)
    base = make_model(tmp_path / "base")
    template = base / "chat_template.jinja"
    plain = "{{ mood }}" + template.read_text()
    template.write_text(plain)
    pairs = [{"prompt": [{"role": "user", "content": q}], "chosen": "<new>", "rejected": "no"} for q in "AB"]
    rows = write_rows(tmp_path / "rows.jsonl", pairs)
    common = ["task=dpo", f"data.test={rows}"]
    options = ["peft=lora", "model.quantize=nf4", "model.new_tokens=['<new>']", "optim.lr=1e-2"]
    options += ["+data.chat_template_kwargs.mood=Glad", "trainer.max_steps=2", "checkpoint.keep_last=0"]
    result = train("runs/a", *common, "model.path=base", f"data.train={rows}", *options)
    expected = {name: value for name, value in result.metrics.items() if name.startswith("test_")}
    run, outputs = tmp_path / "runs/a", (tmp_path / f"out{number}" for number in range(9))
    monkeypatch.chdir(base)

    def repeats_the_test(model, *more):
        metrics = evaluated(next(outputs), *common, f"model.path={model}", *more)
        return metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)

    copy = shutil.copytree(run / "hf", tmp_path / "copy")
    assert repeats_the_test(copy) and repeats_the_test(run / "adapter")
    # An export of version 0.1 has neither the reference nor the options, but its run's folder does.
    (run / "hf" / REFERENCE_FILE).unlink()
    (run / "hf/chat_template.jinja").write_text(plain)
    assert repeats_the_test(run / "hf")
    assert not repeats_the_test(run / "hf", "+data.chat_template_kwargs.mood=Sad")

    monkeypatch.chdir(tmp_path)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(NemoLiteError, match="reference model cannot be read"):
        repeats_the_test(copy)
    make_model(base, seed=1)
    with pytest.raises(NemoLiteError, match="has changed since the run"):
        repeats_the_test(copy)
    assert repeats_the_test(copy, f"model.reference={moved}")


def test_nf4_rounds_the_base_under_an_adapter_of_peft(tmp_path):
    import peft
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    base = make_model(tmp_path / "base", initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = dequantize_4bit(*quantize_4bit(layer.weight.data, quant_type="nf4"))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    ids = model.generate(input_ids=torch.tensor([[70]]), max_new_tokens=12)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": [70], "completion": ids[0, 1:].tolist()}])
    options = [f"model.path={tmp_path / 'adapter'}", f"data.test={rows}", "model.quantize=nf4"]
    loss = model(ids, labels=ids).loss.item()
    assert evaluated(tmp_path / "out", *options)["test_loss"] == pytest.approx(loss, rel=1e-5)
    options += ["trainer.accelerator=cpu", "generate.max_new_tokens=12", f"output_dir={tmp_path / 'replies'}"]
    predict(load_config(options))
    assert json.loads((tmp_path / "replies/metrics.jsonl").read_text()) == {"test_exact_match": 1}
    with pytest.raises(NemoLiteError, match="needs peft=lora"):
        train(tmp_path / "run", f"model.path={base}", "model.quantize=nf4")


@pytest.mark.parametrize(
    ("update", "asked", "chosen"), [(1e-5, "auto", "fp32"), (1e-5, "bf16", "bf16"), (1, "auto", "auto")]
)
def test_a_gpu_keeps_a_small_update_in_fp32(tmp_path, monkeypatch, update, asked, chosen):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "base"))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=1, lora_alpha=update)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr(trained_model, "device_type_for", lambda _: "cuda")
    settings = settings_for(f"model.path={tmp_path / 'adapter'}", f"precision={asked}")
    assert trained_model.open_trained(settings)[0].precision.name == chosen


@pytest.mark.parametrize(
    ("task", "head", "value", "said"),
    [
        ("dpo", None, 0, "Set model.reference"),
        ("reward", None, 0, "has none"),
        ("sft", 1, 0, "would ignore the head"),
        ("sft", None, math.nan, "not finite"),
        ("reward", 1, math.inf, "not finite"),
    ],
)
def test_metrics_that_mean_nothing_are_refused(tmp_path, task, head, value, said):
    folder, rows = make_model(tmp_path / "model", head), write_rows(tmp_path / "rows.jsonl", make_rows(task))
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][0] = value
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(NemoLiteError, match=said):
        evaluated(tmp_path / "out", f"task={task}", f"model.path={folder}", f"data.test={rows}")
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_a_model_is_not_trained_on_the_bundled_sample_before_its_test(tmp_path):
    with pytest.raises(NemoLiteError, match="nemo-lite evaluate"):
        train(tmp_path / "run", "model.path=a", "data.test=b")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("", "Set data.test"),
        ("data.test=a", "Set model.path"),
        ("data.test=a data.train=b optim.lr=1", "no use for data.train, optim.lr"),
    ],
)
def test_what_it_would_ignore_is_refused(tmp_path, command, said):
    with pytest.raises(NemoLiteError, match=said):
        evaluated(tmp_path / "out", *command.split())
