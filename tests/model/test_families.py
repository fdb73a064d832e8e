"""Each family's traits against transformers, and what is refused."""

import json
import random
import shutil
from functools import partial

import httpx
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from nemo_lite import NemoLiteError
from nemo_lite.hf import locate
from tests.models import make_model, train
from tests.parity import assert_matches, prepare, run_checks

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAITS = {
    "llama 2": {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama 3.2": {
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192},
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    },
    "mistral": {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
    "qwen 2.5": {
        "model_type": "qwen2",
        "sliding_window": 64,
        "use_sliding_window": False,
        "max_window_layers": 0,
    },
    "qwen 3": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rms_norm_eps": 1e-2,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    },
    "smollm2": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72},
}


@pytest.mark.parametrize("family", TRAITS)
def test_log_probabilities_and_gradients_at_long_positions(family, tmp_path):
    length = 9000 if family == "llama 3.2" else 1500
    tokens = random.Random(0).choices(range(256), k=length)
    model = {"max_position_embeddings": 131072, "num_hidden_layers": 1} | TRAITS[family]
    check = prepare(tmp_path, "sft", "", model, [{"prompt": tokens[:-50], "completion": tokens[-50:]}])
    assert_matches(run_checks({family: check})[family], 1e-5)


@pytest.mark.parametrize("family", ["llama 3.2", "qwen 2.5", "qwen 3"])
def test_sharded_weights_go_in_and_out_unchanged(family, tmp_path):
    folder = make_model(tmp_path / "model", max_position_embeddings=131072, **TRAITS[family])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    recipe = f"model.path={folder}", "optim.lr=0", "trainer.max_steps=1", "data.global_batch_size=2"
    exported = transformers.AutoModelForCausalLM.from_pretrained(train(tmp_path / "run", *recipe).hf_dir)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
    ids = torch.arange(200)[None]
    assert torch.equal(exported(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "olmo2"}, "model_type 'olmo2'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"intermediate_size": 96}, r"has the shape \(64, 128\), but the config gives \(64, 96\)"),
        ({"num_hidden_layers": 3}, "lacks 9 tensor"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_what_our_layers_cannot_run_is_refused_by_name(change, named, tmp_path):
    config = make_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(NemoLiteError, match=named):
        train(tmp_path / "run", f"model.path={config.parent}", "model.backend=torch")
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_a_window_holds_for_ktos_joined_rows_and_for_rows_of_many_blocks(tmp_path):
    model = {"model_type": "mistral", "sliding_window": 32, "max_position_embeddings": 1024}
    draw = partial(random.Random(0).choices, range(256))
    # Only the joined rows are longer than the window.
    short = [{"prompt": draw(k=n), "completion": draw(k=30 - n), "label": n > 9} for n in (4, 26)]
    long = [{"prompt": draw(k=300), "chosen": draw(k=290), "rejected": draw(k=530)}]
    checks = {
        task: prepare(tmp_path / task, task, "", model, rows)
        for task, rows in (("kto", short), ("dpo", long))
    }
    assert checks["kto"].prepared.architecture.windows == [32, 32]
    for report in run_checks(checks).values():
        assert_matches(report, 1e-5)


def test_missing_or_damaged_weights(tmp_path):
    weights = make_model(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(NemoLiteError, match="damaged or cut short"):
        train(tmp_path / "run", f"model.path={weights.parent}")
    weights.unlink()
    with pytest.raises(NemoLiteError, match=r"has no model\.safetensors"):
        train(tmp_path / "run", f"model.path={weights.parent}")


def test_a_whole_file_wins_over_the_shards_of_an_earlier_save_as_in_transformers(tmp_path):
    folder = make_model(tmp_path / "model")
    earlier = transformers.AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "earlier", seed=1))
    earlier.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    shutil.copytree(tmp_path / "shards", folder, dirs_exist_ok=True)
    hf = train(tmp_path / "run", f"model.path={folder}", "optim.lr=0", "trainer.max_steps=1").hf_dir
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(load_file(hf / "model.safetensors"), dict(expected), rtol=0, atol=0)


def test_a_tied_model_whose_head_differs_in_its_last_row_is_refused(tmp_path):
    path = make_model(tmp_path / "model", tie_word_embeddings=True, vocab_size=2000) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += 1
    save_file(tensors, path)
    with pytest.raises(NemoLiteError, match="Set tie_word_embeddings to false"):
        train(tmp_path / "run", f"model.path={path.parent}")


def test_a_head_is_kept_unless_it_is_reset(tmp_path):
    folder = make_model(tmp_path / "model", head=1)
    recipe = "task=reward", f"model.path={folder}", "optim.lr=0", "trainer.max_steps=1"
    kept, reset = (
        load_file(train(tmp_path / flag, *recipe, f"model.reset_head={flag}").hf_dir / "model.safetensors")
        for flag in ("false", "true")
    )
    assert torch.equal(kept["score.weight"], load_file(folder / "model.safetensors")["score.weight"])
    assert not torch.equal(kept["score.weight"], reset["score.weight"])


def test_a_classifier_cannot_be_trained_as_a_language_model(tmp_path):
    with pytest.raises(NemoLiteError, match="score head in place of the language head"):
        train(tmp_path / "run", f"model.path={make_model(tmp_path / 'model', head=2)}")


def test_a_gated_model_gets_a_plain_message(tmp_path, monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError(
            "403", response=httpx.Response(403, request=httpx.Request("GET", "http://localhost"))
        )

    monkeypatch.setattr(locate, "snapshot_download", gated)
    with pytest.raises(NemoLiteError, match=r"owner/model is gated.*hf auth login"):
        train(tmp_path, "model.path=owner/model")


def test_a_hub_models_weights_are_fetched_last_and_alone(tmp_path, monkeypatch):
    remote, snapshot, asked = make_model(tmp_path / "remote"), tmp_path / "snapshots" / "abc123", []
    save_file({"x": torch.zeros(1)}, remote / "consolidated.safetensors")
    snapshot.mkdir(parents=True)

    def download(name, revision, allow_patterns, tqdm_class):
        asked.append((revision, tqdm_class is None or not tqdm_class(disable=False).disable))
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            (snapshot / file.name).write_bytes(file.read_bytes())
        return snapshot

    monkeypatch.setattr(locate, "snapshot_download", download)
    with pytest.raises(NemoLiteError, match=r"absent\.jsonl"):
        train(tmp_path / "run", "model.path=owner/model", "data.train=absent.jsonl")
    assert not list(snapshot.glob("*.safetensors"))
    train(tmp_path / "run", "model.path=owner/model", "trainer.max_steps=1")
    assert [file.name for file in snapshot.glob("*.safetensors")] == ["model.safetensors"]
    assert asked == [(None, False), (None, False), ("abc123", True)]  # only the weights get a bar
