"""Adapters and added tokens as PEFT and transformers save them, and what an adapter needs around it."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_lite import NemoLiteError, cli
from nemo_lite.hf import merge, nf4
from nemo_lite.hf.any_model.skeleton import build_skeleton, read_config
from nemo_lite.hf.export import merged_tensors
from nemo_lite.training.provenance import Provenance
from tests.model.test_adapters import IDS, load, loss_of, pefts_adapter, source_of, train_on_ids
from tests.models import FAMILIES, WITH_TOWERS, make_model, train, write_rows
from tests.run import runs

EMBEDDING, HEAD, OLD = "model.embed_tokens.weight", "lm_head.weight", 261  # The tiny model's tokens.
BOTH = ["embed_tokens", "lm_head"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """By whether the head is tied."""
    folder = tmp_path_factory.mktemp("bases")
    return {tied: make_model(folder / str(tied), tie_word_embeddings=tied) for tied in (False, True)}


def resized(base, rows):
    model = load(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def as_we_load(folder):
    source = source_of(folder)
    tensors = dict(merged_tensors(source, torch.float32))
    return type(build_skeleton(source)).from_pretrained(None, config=read_config(source), state_dict=tensors)


def assert_same_model(first, second, ids=None):
    """The last token is read too, as that is where a resized matrix differs."""
    if ids is None:
        ids = torch.cat([IDS, torch.tensor([[3, len(first.get_input_embeddings().weight) - 1]])], 1)
    torch.testing.assert_close(first(ids).logits, second(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (264, {}),
        (260, {}),
        (264, {"modules_to_save": BOTH}),
        (264, {"modules_to_save": ["embed_tokens"]}),
        (264, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (OLD, {"modules_to_save": ["embed_tokens"]}),
        (OLD, {"modules_to_save": ["lm_head"]}),
        (OLD, {"trainable_token_indices": [9, 3]}),
        (264, {"trainable_token_indices": [263, 3]}),
        (OLD, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [3]}}),
        (OLD, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}}),
        (OLD, {"target_modules": ["q_proj", "lm_head"]}),
        (264, {"target_modules": ["q_proj", *BOTH]}),
    ],
)
def test_we_load_what_peft_trained(tmp_path, bases, tied, rows, options):
    theirs = pefts_adapter(tmp_path, resized(bases[tied], rows), **options)
    assert_same_model(as_we_load(tmp_path), theirs)


@pytest.mark.parametrize(
    ("tied", "options", "trained"),
    [
        (False, {}, {EMBEDDING: [], HEAD: []}),
        (False, {"trainable_token_indices": [263, 9]}, {EMBEDDING: [9], HEAD: []}),
        (True, {"modules_to_save": ["lm_head"]}, {EMBEDDING: [], HEAD: list(range(264))}),
    ],
)
def test_a_run_that_continues_trains_what_peft_would(tmp_path, bases, tied, options, trained):
    theirs = pefts_adapter(tmp_path / "adapter", resized(bases[tied], 264), **options)
    start, before = tmp_path / "adapter", as_we_load(tmp_path / "adapter").state_dict()
    for name in "first", "second":
        run = train_on_ids(tmp_path / name, start, "peft=lora")
        assert run.metrics["loss"] == loss_of(theirs)
        after, start = runs.weights(run.hf_dir), run.hf_dir / "adapter"
        for tensor, rows in trained.items():
            assert (after[tensor] != before[tensor]).any(1).nonzero().flatten().tolist() == rows
        theirs = peft.PeftModel.from_pretrained(resized(bases[tied], 264), start)
        assert_same_model(load(run.hf_dir), theirs)
    assert cli.main(["export", str(run.output_dir), str(tmp_path / "again")]) == 0
    torch.testing.assert_close(runs.weights(tmp_path / "again"), after)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_the_factors_of_a_vision_encoder_are_merged_and_kept(tmp_path, family):
    def whole(folder):
        return transformers.AutoModelForImageTextToText.from_pretrained(folder)

    base = make_model(tmp_path / "base", **WITH_TOWERS[family])
    theirs = pefts_adapter(tmp_path / "adapter", whole(base), target_modules="all-linear")
    expected = theirs.merge_and_unload().state_dict()
    torch.testing.assert_close(as_we_load(tmp_path / "adapter").state_dict(), expected)
    run = train_on_ids(tmp_path / "run", tmp_path / "adapter", "peft=lora", "peft.rank=8")
    exported, stock = whole(run.hf_dir).state_dict(), whole(base).state_dict()
    vision = [name for name in expected if "vis" in name]
    assert any(not torch.equal(stock[name], expected[name]) for name in vision)
    torch.testing.assert_close([exported[name] for name in vision], [expected[name] for name in vision])
    again = peft.PeftModel.from_pretrained(whole(base), run.hf_dir / "adapter").merge_and_unload()
    torch.testing.assert_close(again.state_dict(), exported)


_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": OLD}


@pytest.mark.parametrize(
    ("config", "second"),
    [
        (FAMILIES["gemma4_text"] | _PER_LAYER, "model.embed_tokens_per_layer.weight"),
        ({"model_type": "phi", "tie_word_embeddings": False}, "lm_head.bias"),
    ],
)
def test_new_tokens_get_rows_in_every_table(tmp_path, config, second):
    """The tokenizer has a token past the embedding already, and the new one comes after that."""
    base = make_model(tmp_path / "base", **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<past>"])
    tokenizer.save_pretrained(base)
    ids = [5, OLD + 1, 7, OLD + 1, 8]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": ids[:1], "completion": ids[1:]}])
    overrides = f"model.path={base}", f"data.train={rows}", f"data.val={rows}", 'model.new_tokens=["<a>"]'
    run = train(tmp_path / "run", *overrides, "peft=lora", "trainer.max_steps=2", "optim.lr=1e-2")
    before, after, exported = runs.weights(base), runs.weights(run.hf_dir), load(run.hf_dir)
    for name in EMBEDDING, second:
        assert len(after[name]) == OLD + 2 and torch.equal(after[name][:OLD], before[name])
        torch.testing.assert_close(after[name][OLD], before[name].mean(0))
        assert not torch.allclose(after[name][OLD + 1], after[name][OLD])
    batch = torch.tensor([ids])
    assert run.metrics["val_loss"] == pytest.approx(exported(batch, labels=batch).loss.item(), rel=1e-5)
    assert_same_model(exported, peft.AutoPeftModelForCausalLM.from_pretrained(run.hf_dir / "adapter"))
    assert_same_model(exported, as_we_load(run.hf_dir / "adapter"))
    served = transformers.AutoTokenizer.from_pretrained(run.hf_dir)
    assert served.decode([OLD + 1, served.eos_token_id], skip_special_tokens=True) == "<a>"


def test_a_given_value_is_never_replaced_by_the_adapters(tmp_path, bases):
    theirs = pefts_adapter(tmp_path / "adapter", bases[False])
    notes = {"quantize": "nf4"}
    (tmp_path / "adapter/nemo_lite_adapter.json").write_text(json.dumps(notes))
    every = "[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"
    given = "peft=lora", "peft.rank=16", "peft.alpha=32", f"peft.targets={every}", "model.quantize=null"
    run = train_on_ids(tmp_path / "run", tmp_path / "adapter", *given)
    config = peft.PeftConfig.from_pretrained(run.hf_dir / "adapter")
    assert (config.r, config.lora_alpha, len(config.target_modules)) == (16, 32, 7)
    assert run.metrics["loss"] == loss_of(theirs)  # A base in NF4 would give another.


def test_a_run_of_version_0_1_resumes_with_the_rows_and_the_alpha_that_it_had(tmp_path, bases, monkeypatch):
    """That version trained no end token, and let the adapter's alpha of 6 replace a given 32."""
    pefts_adapter(tmp_path / "adapter", bases[False])
    overrides = f"model.path={tmp_path / 'adapter'}", "peft=lora", "trainer.max_steps=2"
    saves = "checkpoint.every_n_steps=1", "checkpoint.keep_last=2"
    export_plan = Provenance.export_plan
    with monkeypatch.context() as old:
        old.setattr("nemo_lite.training.prepared_run.rows_to_learn", lambda *_: {})
        old_rule = {"defaults_follow_adapter": True}
        old.setattr(Provenance, "export_plan", lambda *given: export_plan(*given).model_copy(update=old_rule))
        whole = train(tmp_path / "whole", *overrides, *saves)
    resume = f"resume={whole.output_dir}/checkpoints/step-000001"
    resumed = train(tmp_path / "resumed", *overrides, "peft.alpha=32", resume)
    torch.testing.assert_close(runs.weights(resumed.hf_dir), runs.weights(whole.hf_dir), atol=0, rtol=0)


@pytest.fixture(scope="module")
def our_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    return train_on_ids(folder / "run", make_model(folder / "base"), "peft=lora").output_dir


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_our_adapter_is_refused_on_another_base(tmp_path, our_run, has_fingerprint):
    """Version 0.1 noted no fingerprint, but its run has one."""
    adapter = shutil.copytree(our_run, tmp_path / "run", symlinks=True) / "hf/adapter"
    base = shutil.copytree(our_run.parent / "base", tmp_path / "moved")
    edits = {"adapter_config.json": {"base_model_name_or_path": str(base)}}
    edits["nemo_lite_adapter.json"] = {} if has_fingerprint else {"base_fingerprint": None}
    for name, edit in edits.items():
        (adapter / name).write_text(json.dumps(json.loads((adapter / name).read_text()) | edit))
    assert_same_model(as_we_load(adapter), load(our_run / "hf"))
    tensors = load_file(base / "model.safetensors")
    save_file(tensors | {EMBEDDING: 2 * tensors[EMBEDDING]}, base / "model.safetensors")
    with pytest.raises(NemoLiteError, match="is not the model that the adapter"):
        as_we_load(adapter)


@pytest.mark.parametrize("name", ["nemo_lite_adapter.json", "tokenizer.json", "chat_template.jinja"])
def test_our_adapter_is_refused_without_one_of_its_files(tmp_path, our_run, name):
    adapter = shutil.copytree(our_run / "hf/adapter", tmp_path / "adapter")
    (adapter / name).unlink()
    with pytest.raises(NemoLiteError, match=f"lacks its {name}"):
        as_we_load(adapter)


def test_the_bases_special_tokens_do_not_override_the_adapters(tmp_path):
    base = make_model(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": tokenizer.eos_token}))
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(260)
    pefts_adapter(tmp_path / "adapter", base)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert cli.main(["export", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").eos_token_id == 260


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_merge_in_blocks_is_the_whole_merge(monkeypatch, is_transposed):
    monkeypatch.setattr(merge, "_BLOCK_VALUES", 64)
    weight, a, b = torch.randn(3, 192, 128), torch.randn(3, 2, 128), torch.randn(3, 192, 2)
    update = merge.Update.of(*((b.mT, a.mT) if is_transposed else (a, b)), 0.5, is_transposed)
    torch.testing.assert_close(
        merge.merged(weight, update, rounds_to_nf4=True, is_transposed=is_transposed),
        nf4.round_trip(weight, is_transposed) + 0.5 * b @ a,
    )
