"""A checkpoint's export is the run's own."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint.to_hf import export_checkpoint
from nemo_lite.hf import export_folder
from tests.models import make_model
from tests.run.runs import ROWS, At, train, unbroken, weights


def files_of(folder):
    """But for the model card, which the commands add with the run's metrics."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "README.md"}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_has_the_bytes_of_the_runs_export_in_shards_too(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(export_folder, "SHARD_BYTES", 100_000)
    hf = train(tmp_path / "run", "trainer.max_steps=1", f"precision={precision}").hf_dir
    export_checkpoint(tmp_path / "run/checkpoints/step-000001", tmp_path / "hf", tmp_path / "cache")
    assert files_of(tmp_path / "hf") == files_of(hf)
    assert len(set(json.loads((hf / "model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    loaded = transformers.AutoModelForCausalLM.from_pretrained(hf)
    torch.testing.assert_close(dict(loaded.state_dict()), weights(hf), rtol=0, atol=0)


def test_a_folder_of_something_else_is_never_replaced(tmp_path):
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "config.json").write_text("keep")
    with pytest.raises(NemoLiteError, match="is not a model, so it is not replaced"):
        export_checkpoint(unbroken() / "checkpoints/step-000009", mine, tmp_path / "cache")
    with pytest.raises(NemoLiteError, match="is not a checkpoint, so it is not replaced"):
        train(tmp_path / "run", callbacks=[At(1, lambda module: module.trainer.save_checkpoint(mine))])
    assert files_of(mine) == {"config.json": b"keep"}


def test_an_export_replaces_a_models_own_files_and_keeps_the_others(tmp_path, monkeypatch):
    checkpoint, folder = unbroken() / "checkpoints/step-000009", tmp_path / "model"
    with monkeypatch.context() as patch:
        patch.setattr(export_folder, "SHARD_BYTES", 100_000)
        export_checkpoint(checkpoint, folder, tmp_path / "cache")
    (folder / "README.md").write_text("card")
    (folder / "special_tokens_map.json").write_text("of another tokenizer")
    export_checkpoint(checkpoint, folder, tmp_path / "cache")
    assert files_of(folder) == files_of(unbroken() / "hf") and (folder / "README.md").read_text() == "card"

    monkeypatch.chdir(folder)
    with pytest.raises(NemoLiteError, match="cannot go to the working one"):
        export_checkpoint(checkpoint, Path("."), tmp_path / "cache")


def test_the_tokenizer_is_exported_though_the_source_moves_during_the_run(tmp_path):
    source = make_model(tmp_path / "model")
    names, move = files_of(source).keys(), At(1, lambda _: source.rename(tmp_path / "moved"))
    hf = train(tmp_path / "run", f"model.path={source}", "trainer.max_steps=2", callbacks=[move]).hf_dir
    assert not source.exists() and files_of(hf).keys() == names


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_tied_embeddings_under_a_pipeline(tmp_path, stages):
    source = make_model(tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=4)
    overrides = [f"model.path={source}", "trainer.max_steps=1", "data.shuffle=false", "optim.clip_grad=null"]
    hf = train(tmp_path / "run", *overrides, f"trainer.devices={stages}", f"parallel.pp={stages}").hf_dir
    export_checkpoint(tmp_path / "run/checkpoints/step-000001", tmp_path / "hf", tmp_path / "cache")
    assert files_of(tmp_path / "hf") == files_of(hf)
    exported = transformers.AutoModelForCausalLM.from_pretrained(hf)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight

    twin = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(source), []
    for row in ROWS["sft"][:4]:
        tokens = torch.tensor(
            [*tokenizer(row["prompt"] + row["completion"]).input_ids, tokenizer.eos_token_id]
        )
        each = torch.nn.functional.cross_entropy(
            twin(tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
        )
        losses.append(each[len(tokenizer(row["prompt"]).input_ids) - 1 :])
    torch.cat(losses).mean().backward()
    torch.optim.AdamW(twin.parameters(), lr=3e-3, eps=1e-3, weight_decay=0).step()
    torch.testing.assert_close(exported(tokens[None]).logits, twin(tokens[None]).logits, rtol=0, atol=1e-5)
