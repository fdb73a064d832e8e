"""Models that are published with towers, under other prefixes or transposed: their exports and adapters."""

import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_lite import predict
from nemo_lite.commands.inference.reply_log import ReplyLog
from nemo_lite.hf.plain_torch import plain_delta_rules
from tests.model.test_adapters import IDS, train_on_ids
from tests.model.test_quantized_files import publish
from tests.models import FAMILIES, WITH_TOWERS, make_model, write_rows
from tests.run import runs
from tests.settings import config_for

MODELS = WITH_TOWERS | {
    "gemma4": WITH_TOWERS["gemma4"] | FAMILIES["gemma4_moe"],
    "gpt_oss": FAMILIES["gpt_oss"],
}


def published(folder, family):
    make_model(folder, **MODELS[family])
    if family.startswith("qwen"):
        save_file(runs.weights(folder) | {"mtp.fc.weight": torch.randn(4, 8)}, folder / "model.safetensors")
    return folder


def in_its_class(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def logits_of(model):
    with plain_delta_rules(getattr(model, "get_base_model", lambda: model)()), torch.no_grad():
        return model(input_ids=IDS).logits[0]


def loss_of(model):
    return pytest.approx(
        torch.nn.functional.cross_entropy(logits_of(model)[:-1], IDS[0, 1:]).item(), rel=1e-5
    )


@pytest.mark.parametrize("family", MODELS)
def test_a_run_goes_from_transformers_layers_to_ours_and_its_export_keeps_the_towers(tmp_path, family):
    base, run = published(tmp_path / "base", family), tmp_path / "run"
    validated = f"data.val={run.with_suffix('.jsonl')}"
    first = train_on_ids(run, base, validated, "model.backend=transformers")
    second = train_on_ids(run, base, validated, "resume=auto", steps=2)
    assert second.metrics["loss"] == pytest.approx(first.metrics["val_loss"], rel=1e-5)
    exported = in_its_class(second.hf_dir)
    assert type(exported) is type(in_its_class(base)) and second.metrics["val_loss"] == loss_of(exported)
    before, after = runs.weights(base), runs.weights(second.hf_dir)
    assert before.keys() == after.keys()
    others = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert family == "gpt_oss" or (others and all(torch.equal(before[name], after[name]) for name in others))


@pytest.mark.parametrize("family", MODELS)
def test_peft_loads_the_adapter_and_so_do_we(tmp_path, family):
    base = published(tmp_path / "base", family)
    whole = {"gpt_oss": "[router]", "gemma4": "[router]", "gemma3": "[embed_tokens]"}.get(family, "[]")
    run = train_on_ids(tmp_path / "run", base, "peft=lora", "peft.rank=2", f"peft.modules_to_save={whole}")
    adapter, merged = run.hf_dir / "adapter", in_its_class(run.hf_dir)
    assert run.metrics["loss"] != loss_of(merged)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
        theirs = [peft.PeftModel.from_pretrained(in_its_class(base), adapter)]
        theirs.append(peft.AutoPeftModelForCausalLM.from_pretrained(adapter))
    if family == "qwen3_5":  # This class has other names, and must not end up without the adapter in silence.
        with pytest.raises(ValueError, match="exclu"):
            peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    for model in theirs:
        torch.testing.assert_close(logits_of(model), logits_of(merged), atol=1e-4, rtol=1e-4)
    assert train_on_ids(tmp_path / "again", adapter, "peft=lora").metrics["loss"] == loss_of(merged)
    rows = write_rows(tmp_path / "prompt.jsonl", [{"input_ids": IDS[0].tolist()}])
    given = [
        f"model.path={adapter}",
        f"data.test={rows}",
        "trainer.accelerator=cpu",
        "generate.max_new_tokens=2",
    ]
    for backend in ("auto", "transformers"):
        predict(config_for(*given, f"model.backend={backend}", f"output_dir={tmp_path / backend}"))
        assert ReplyLog(tmp_path / backend).replies()[0, 0].tokens[0] == logits_of(merged)[-1].argmax()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gpt_oss"])
def test_a_classifier_and_its_adapter_score_as_in_transformers(tmp_path, family):
    base = published(tmp_path / "base", family)
    rows = [{"input_ids": IDS[0].tolist(), "label": 0.5}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    overrides = "task=seq_cls", f"data.train={data}", f"data.val={data}", "task.problem_type=regression"
    run = train_on_ids(tmp_path / "run", base, *overrides, "peft=lora", "optim.lr=1e-3")
    config = transformers.AutoConfig.from_pretrained(run.hf_dir)
    start = transformers.AutoModelForSequenceClassification.from_pretrained(base, config=config)
    for model in in_its_class(run.hf_dir), peft.PeftModel.from_pretrained(start, run.hf_dir / "adapter"):
        assert run.metrics["val_loss"] == pytest.approx((logits_of(model).item() - 0.5) ** 2, rel=1e-3)


def test_gpt_oss_in_mxfp4_trains_and_exports_unpacked(tmp_path):
    base = make_model(tmp_path / "base", **FAMILIES["gpt_oss"] | {"intermediate_size": 64})
    plain, tensors = in_its_class(base), runs.weights(base)
    names = set(tensors)
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    publish(base, tensors, {"quant_method": "mxfp4"})
    for name, override in {"lora": "model.quantize=null", "qlora": "model.quantize=nf4"}.items():
        run = train_on_ids(tmp_path / name, base, "peft=lora", override, f"data.val={tmp_path / name}.jsonl")
        assert (run.metrics["loss"] == loss_of(plain)) == (name == "lora")
        assert "quantization_config" not in json.loads((run.hf_dir / "config.json").read_text())
        assert runs.weights(run.hf_dir).keys() == names
        assert run.metrics["val_loss"] == loss_of(in_its_class(run.hf_dir))
