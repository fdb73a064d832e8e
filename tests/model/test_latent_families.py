"""DeepSeek-V3, Kimi K2 and GLM-4.7-Flash in the forms in which they are published."""

import base64
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from nemo_lite import NemoLiteError
from nemo_lite.cli import main
from nemo_lite.hf.any_model.choice import choose_layers
from nemo_lite.hf.source import ModelSource
from tests.model.test_quantized_files import FP8, fp8
from tests.models import FAMILIES, make_model, metric_lines, train, write_rows
from tests.run import runs
from tests.settings import settings_for
from tests.test_plan import model_folder

MERGED = ["ab", "bc", "abc", "aB", "12", "34", "中".encode()[:2], "中", "中a"]
ADDED = {
    265: "[BOS]",
    266: "[EOS]",
    267: "<|im_end|>",
    269: "<|im_user|>",
    270: "<|im_assistant|>",
    273: "[PAD]",
}
TEMPLATE = (
    "{% for turn in messages %}<|im_{{ turn.role }}|>{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>{% endif %}"
)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_kimi_publishes_it(folder):
    """It has a type that transformers does not know, names code of its own, and has no tokenizer.json."""
    ids = {"vocab_size": 274, "bos_token_id": 265, "eos_token_id": 267, "pad_token_id": 273}
    make_model(folder, **FAMILIES["deepseek_v3"] | ids)
    code = {"AutoConfig": "configuration_deepseek.Config", "AutoModelForCausalLM": "modeling_deepseek.Model"}
    edit_config(folder, model_type="kimi_k2", auto_map=code, scoring_func="sigmoid", topk_method="noaux_tc")
    tokens = [
        *(bytes([byte]) for byte in range(256)),
        *(t if isinstance(t, bytes) else t.encode() for t in MERGED),
    ]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenizer.json").unlink()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id_: {"content": text, "special": True} for id_, text in ADDED.items()},
        **{"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return folder


def test_kimi_trains_on_chats_without_its_code_and_transformers_loads_the_export(tmp_path):
    turns = [{"role": "user", "content": "abcd aB"}, {"role": "assistant", "content": "12345中a"}]
    rows, model = (
        write_rows(tmp_path / "rows.jsonl", [{"messages": turns}]),
        as_kimi_publishes_it(tmp_path / "kimi"),
    )
    recipe = [f"model.path={model}", f"data.train={rows}", "optim.lr=0", "trainer.max_steps=1"]
    exported = train(tmp_path / "run", *recipe, "model.backend=torch").hf_dir

    # No token crosses into a capital, past a third digit, or out of Chinese.
    prompt, answer = [269, 258, *b"d aB", 267, 270], [260, *b"345", 263, *b"a", 267]
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    assert tokenizer.apply_chat_template(turns)["input_ids"] == prompt + answer
    loaded = transformers.AutoModelForCausalLM.from_pretrained(exported, experts_implementation="eager")
    loss = loaded(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    assert metric_lines(tmp_path / "run")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("family", "peft"), [("deepseek_v3", "none"), ("glm4_moe_lite", "lora")])
def test_fp8_blocks_are_dequantized_and_the_prediction_layer_is_carried(tmp_path, family, peft):
    folder = make_model(tmp_path / "model", **FAMILIES[family] | {"moe_intermediate_size": 32})
    expected = runs.weights(folder) | {"model.layers.2.eh_proj.weight": torch.zeros(64, 128)}
    expected["model.layers.2.enorm.weight"] = torch.randn(64)
    stored = dict(expected)
    for name in (name for name in expected if "_proj" in name):
        stored[name], stored[f"{name}_scale_inv"], expected[name] = fp8(expected[name].shape)
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config=FP8, num_nextn_predict_layers=1)
    run = runs.train(
        tmp_path / "run", f"model.path={folder}", f"peft={peft}", "optim.lr=0", "trainer.max_steps=1"
    )
    expected = {name: values.float() for name, values in expected.items()}
    torch.testing.assert_close(runs.weights(run.hf_dir), expected)


def test_a_run_begun_on_transformers_layers_resumes_on_ours(tmp_path):
    model = make_model(tmp_path / "model", **FAMILIES["deepseek_v3"])
    recipe = f"model.path={model}", "peft=lora", "trainer.max_steps=3"
    runs.preempt(tmp_path / "run", 2, *recipe, "model.backend=transformers")
    resumed = runs.train(tmp_path / "run", *recipe, "resume=auto", callbacks=[steps := runs.Steps()])
    assert list(steps.rows) == [3]
    unbroken = runs.train(tmp_path / "ours", *recipe)
    torch.testing.assert_close(*(runs.weights(run.hf_dir) for run in (resumed, unbroken)), atol=1e-6, rtol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_verify_shrinks_it(tmp_path, family):
    model = make_model(tmp_path / "model", **FAMILIES[family] | {"num_hidden_layers": 3})
    assert (
        main(["verify", "--shrink", f"model.path={model}", "trainer.accelerator=cpu", *runs.options()]) == 0
    )


def described(tmp_path, **config):
    settings = settings_for(
        model_folder(tmp_path / "model", **FAMILIES["deepseek_v3"] | config), "model.random_init=true"
    )
    return choose_layers(settings, ModelSource.open(settings.model))


@pytest.mark.parametrize(
    "change", [{"index_topk": 2048}, {"scoring_func": "softmax"}, {"topk_method": "greedy"}]
)
def test_a_variant_that_no_layers_compute_is_refused(tmp_path, change):
    with pytest.raises(NemoLiteError, match=f"{next(iter(change))}=.*Neither our layers nor transformers'"):
        described(tmp_path, **change)


@pytest.mark.parametrize("change", [{"attention_bias": True}, {"n_shared_experts": 0}])
def test_a_variant_that_only_transformers_computes_goes_there_and_says_why(tmp_path, change):
    settings, model = described(tmp_path, **change)
    assert settings.model.backend == "transformers" and next(iter(change)) in model.fallback_reason
