"""Whole runs on transformers' layers: resuming, exports, adapters, and the other commands."""

import json
import re
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nemo_lite
from nemo_lite import NemoLiteError
from nemo_lite.cli import main
from nemo_lite.hf.any_model.skeleton import auto_class
from tests.any_model.families import BACKEND, make_family
from tests.models import metric_lines
from tests.run import runs

IDS = torch.arange(40, 70)[None]
UNREAD = "model.language_model.layers.2.self_attn.k_proj.weight"
LORA = ("peft=lora", "peft.rank=4", "peft.alpha=6")


def loaded(folder, kind=None):
    kind = kind or auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, output_loading_info=True, experts_implementation="eager")
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def as_published(folder, family):
    tensors = runs.weights(make_family(folder, family))
    if family == "gpt2":  # Its names lack the body's, and it holds the causal masks.
        tensors = {name.removeprefix("transformer."): each for name, each in tensors.items()}
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
    if family == "gemma4":  # A layer that reads another's keys has a projection for them all the same.
        tensors[UNREAD] = torch.ones(32, 64)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "family",
    [
        *("gpt2", "gpt_neox", "phi", "phi3", "olmo2", "smollm3", "gemma2", "gemma3", "gemma4"),
        *("deepseek_v3", "bamba", "bloom"),
    ],
)
def test_a_resumed_run_ends_as_the_unbroken_one_and_its_export_loads(family, tmp_path):
    model = as_published(tmp_path / "model", family)
    recipe = [f"model.path={model}", BACKEND, "trainer.max_steps=2", runs.validated()]
    whole = runs.train(tmp_path / "whole", *recipe, "checkpoint.every_n_steps=1", "checkpoint.keep_last=2")
    resumed = runs.train(tmp_path / "resumed", *recipe, f"resume={tmp_path}/whole/checkpoints/step-000001")
    assert [line["step"] for line in metric_lines(resumed.output_dir)][-1:] == [2]
    before, after = runs.weights(model), runs.weights(whole.hf_dir)
    torch.testing.assert_close(runs.weights(resumed.hf_dir), after, rtol=0, atol=0)

    assert before.keys() == after.keys()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    kept = (
        "vision_tower",
        "multi_modal_projector",
        ".attn.bias",
        "correction_bias",
        "layer_scalar",
        "embed_vision",
        UNREAD,
    )
    assert unchanged == {name for name in before if any(part in name for part in kept)}
    assert (loaded(whole.hf_dir)(IDS).logits - loaded(model)(IDS).logits).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_run_begun_on_transformers_layers_resumes_on_ours(family, tmp_path):
    path = f"model.path={make_family(tmp_path / 'model', family)}"
    runs.preempt(tmp_path / "run", 2, path, BACKEND)
    runs.train(
        tmp_path / "run", path, "resume=auto", "model.backend=torch", callbacks=[steps := runs.Steps()]
    )
    assert min(steps.rows) == 3
    runs.assert_same_run(tmp_path / "run", runs.train(tmp_path / "ours", path).output_dir, tolerance=1e-5)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gpt2", "model.quantize=nf4"),
        ("gpt_neox", "peft.modules_to_save=[embed_tokens,lm_head]"),
        ("gemma4", ""),
        ("qwen3_vl_moe", ""),
        ("deepseek_v3", ""),
        ("jamba", ""),
        ("ctrl", ""),
        ("exaone", ""),
        ("bamba", ""),
    ],
)
def test_peft_loads_the_adapter_and_a_run_goes_on_from_it(family, overrides, tmp_path):
    model = as_published(tmp_path / "model", family)
    recipe = [*LORA, BACKEND, runs.validated(), "trainer.max_steps=2", *overrides.split()]
    run = runs.train(tmp_path / "run", f"model.path={model}", *recipe, "optim.lr=3e-2")
    adapter, merged = run.hf_dir / "adapter", loaded(run.hf_dir)(IDS).logits
    base = loaded(model)
    if "nf4" in overrides:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for part in (part for part in base.modules() if type(part).__name__ == "Conv1D"):
            packed = quantize_4bit(part.weight.data.T.contiguous(), blocksize=64, quant_type="nf4")
            part.weight.data = dequantize_4bit(*packed).T.contiguous()
    assert (base(IDS).logits - merged).abs().max() > 1e-2
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(base, adapter)
    torch.testing.assert_close(adapted(input_ids=IDS).logits, merged, rtol=1e-4, atol=1e-4)

    again = runs.train(tmp_path / "again", f"model.path={adapter}", *recipe, "optim.lr=1e-12")
    assert again.metrics["val_loss"] == pytest.approx(run.metrics["val_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_vl_moe"])
def test_an_adapter_generates_what_its_merged_export_does(family, tmp_path):
    model = as_published(tmp_path / "model", family)
    export = runs.train(
        tmp_path / "run", f"model.path={model}", *LORA, "optim.lr=3e-2", "trainer.max_steps=2"
    ).hf_dir
    test, written = runs.options()[1].replace("data.train", "data.test"), []
    for number, path in enumerate((export, export / "adapter")):
        options = [f"model.path={path}", "generate.max_new_tokens=3", f"output_dir={tmp_path}/{number}"]
        assert main(["predict", test, "trainer.accelerator=cpu", *options]) == 0
        written.append((tmp_path / f"{number}/predictions.jsonl").read_text())
    assert written[0] == written[1] and len(written[0].splitlines()) == len(runs.WORDS)


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_a_classifier_predicts_as_its_export_does_in_transformers(family, tmp_path):
    model = make_family(tmp_path / "model", family)
    run = runs.train(tmp_path / "run", f"model.path={model}", BACKEND, task="seq_cls")
    test = runs.options("seq_cls")[1].replace("data.train", "data.test")
    recipe = [
        f"model.path={run.hf_dir}",
        test,
        BACKEND,
        "trainer.accelerator=cpu",
        f"output_dir={tmp_path}/out",
    ]
    assert main(["predict", *recipe]) == 0
    classifier = loaded(run.hf_dir, transformers.AutoModelForSequenceClassification)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.hf_dir)
    lines = [json.loads(line) for line in (tmp_path / "out/predictions.jsonl").read_text().splitlines()]
    inputs = tokenizer([line["text"] for line in lines], padding=True, return_tensors="pt")
    expected = classifier(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask).logits.softmax(-1)
    torch.testing.assert_close(torch.tensor([list(line["scores"].values()) for line in lines]), expected)


def test_auto_says_why_and_new_tokens_and_frozen_tensors_work(tmp_path, capsys):
    model = make_family(tmp_path / "model", "lfm2", vocab_size=261)
    options = ["model.new_tokens=['<tool>']", "model.freeze=[*.conv.*]"]
    run = runs.train(tmp_path / "run", f"model.path={model}", *options, task="dpo")
    said = " ".join(capsys.readouterr().out.split())
    assert "has model_type 'lfm2', for which we have no layers" in said and "no TP, CP, PP" in said
    assert "padded, not packed, because a convolution" in said and "prompt is computed twice" in said
    assert len(loaded(run.hf_dir).lm_head.weight) == 262
    before, after = runs.weights(model), runs.weights(run.hf_dir)
    assert all(torch.equal(before[name], after[name]) == (".conv." in name) for name in before)


def test_another_reference_must_have_the_same_config(tmp_path):
    model = make_family(tmp_path / "model", "olmo2")
    tuned = runs.train(tmp_path / "sft", f"model.path={model}").hf_dir
    recipe = [f"model.path={tuned}", f"model.reference={model}", "trainer.max_steps=1"]
    assert abs(runs.train(tmp_path / "dpo", *recipe, task="dpo").metrics["loss"] - 0.693147) > 1e-3
    edit_config(model, rms_norm_eps=0.1)
    with pytest.raises(NemoLiteError, match="differs in config"):
        runs.train(tmp_path / "other", *recipe, task="dpo")


def test_plan_and_a_shrunken_verify_need_no_weights(tmp_path, capsys):
    model = make_family(tmp_path / "model", "gpt_neox")
    (model / "model.safetensors").unlink()
    path = f"model.path={edit_config(model, num_hidden_layers=40, hidden_size=1024, num_attention_heads=64)}"
    assert main(["plan", path, "peft=lora"]) == 0
    said = capsys.readouterr().out
    assert "with the transformers back end" in said and "not estimated for transformers' layers" in said
    weights, trained = (
        int(count.replace(",", "")) for count in re.search(r"(\S+) weights, (\S+) values", said).groups()
    )
    # A trained value has a weight, a gradient, its master's remainder and two moments.
    assert f"take {(2 * weights + (2 + 4 + 2 + 8) * trained) / 2**20:.1f} MiB" in said
    assert main(["verify", "--shrink", path, "trainer.accelerator=cpu", "data.global_batch_size=2"]) == 0


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gpt2", "trainer.devices=2 parallel.tp=2", "model_type 'gpt2'.*parallel.tp=2.*llama, mistral"),
        ("llama", f"{BACKEND} trainer.devices=2 parallel.pp=2", "does not have parallel.pp=2"),
        ("gpt2", "model.recompute=selective", "does not have model.recompute=selective"),
        ("gpt2", "model.backend=torch", "Without model.backend=torch"),
        ("cohere", "task=reward", "no classification class"),
        ("gpt2", "model.router_aux_loss_coef=0.1", "no balance loss"),
    ],
)
def test_what_needs_our_layers_is_refused_by_name(family, overrides, message, tmp_path):
    path = f"model.path={make_family(tmp_path / 'model', family)}"
    config = nemo_lite.load_config(
        [path, "trainer.accelerator=cpu", f"output_dir={tmp_path}/run", *overrides.split()]
    )
    with pytest.raises(NemoLiteError, match=message):
        nemo_lite.train(config)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    model = make_family(tmp_path / "model", "llama", is_causal=False)
    with pytest.raises(NemoLiteError, match="sees the tokens after it"):
        runs.train(tmp_path / "run", f"model.path={model}")


OWN_CODE = """
import os
from transformers import Olmo2Config, Olmo2ForCausalLM

open(os.environ["RAN_MARK"], "w").close()

class OwnConfig(Olmo2Config):
    model_type = "own"

class OwnForCausalLM(Olmo2ForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("RAN_MARK", str(mark := tmp_path / "ran"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    known = make_family(tmp_path / "known", "olmo2")
    (known / "own.py").write_text(OWN_CODE)
    edit_config(known, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"})
    model = edit_config(
        shutil.copytree(known, tmp_path / "own"), model_type="own", architectures=["OwnForCausalLM"]
    )
    expected = runs.train(tmp_path / "expected", f"model.path={known}").hf_dir
    with pytest.raises(NemoLiteError, match=r"model\.trust_remote_code=true"):
        runs.train(tmp_path / "run", f"model.path={model}")
    assert not mark.exists()
    export = runs.train(tmp_path / "run", f"model.path={model}", "model.trust_remote_code=true").hf_dir
    assert mark.exists()
    torch.testing.assert_close(load_file(export / "model.safetensors"), runs.weights(expected))
    exported = transformers.AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True)
    assert type(exported).__name__ == "OwnForCausalLM"
