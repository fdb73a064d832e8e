"""`model.freeze` and `model.new_tokens`, against transformers under torch's AdamW."""

import json
import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from nemo_lite import NemoLiteError, cli
from nemo_lite.checkpoint.index import read_index
from nemo_lite.checkpoint.to_hf import export_checkpoint
from tests import parity
from tests.checkpoint.test_layouts import DP, ONE, PP, TP, hop
from tests.model.test_adapters import assert_same_logits, load
from tests.models import FAMILIES, make_model, metric_lines, train, write_rows
from tests.run import runs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS, OLD = 'model.new_tokens=["<a>","<b>"]', 261  # The tiny model has this many tokens.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def rows_with_new_tokens(folder):
    rows = [{"prompt": [5, OLD, 7 + row], "completion": [OLD + 1, 9, OLD, 20 + row]} for row in range(4)]
    return f"data.train={write_rows(folder / 'rows.jsonl', rows)}", rows


def grown(folder):
    model = load(folder)
    model.resize_token_embeddings(OLD + 2, mean_resizing=False)
    for matrix in model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data:
        matrix[OLD:] = matrix[:OLD].mean(0)
    return model


def test_frozen_tensors_and_new_rows_train_as_in_torch_through_every_layout(tmp_path):
    """Under PP the second stage has nothing left to train but the new tokens' rows of the tied head."""
    base = make_model(tmp_path / "base", tie_word_embeddings=True, **FAMILIES["qwen3_moe"])
    data, rows = rows_with_new_tokens(tmp_path)
    frozen = (
        "model.freeze=[lm_head.*,*.k_proj.*,*.mlp.gate.weight,*.experts.1.*,model.layers.1.*,model.norm.*]"
    )
    overrides = (
        f"model.path={base}",
        data,
        TOKENS,
        frozen,
        "optim.schedule=constant",
        "optim.weight_decay=0.1",
    )
    layouts = [[*TP, "parallel.ep=2"], PP, [*DP, "parallel.cp=2", "parallel.expert_tp=2"], ONE]
    runs.assert_same_run(tmp_path / "run", hop(tmp_path / "run", layouts, *overrides), 1e-5)

    model, ids = grown(base), torch.tensor([row["prompt"] + row["completion"] for row in rows])
    masks = {}  # They mark the values that are trained.
    for name, parameter in model.named_parameters():
        masks[parameter] = mask = torch.full_like(parameter, "layers.0." in name, dtype=torch.bool)
        if name == EMBEDDING:
            mask[OLD:] = True
        elif "experts" in name:
            mask[1] = False
        elif "k_proj" in name or "gate.weight" in name:
            mask.zero_()
    groups = [{"params": [each], "weight_decay": 0.1 * (each.dim() > 1)} for each in masks]
    optimizer, start = torch.optim.AdamW(groups, lr=3e-3, eps=1e-3), [each.detach().clone() for each in masks]
    for line in metric_lines(tmp_path / "run"):
        loss = model(ids, labels=ids.where(torch.arange(7) >= 3, -100)).loss
        model.zero_grad()
        loss.backward()
        for parameter, mask in masks.items():
            parameter.grad *= mask
        norm = torch.nn.utils.clip_grad_norm_(masks, 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        optimizer.step()
        for (parameter, mask), values in zip(masks.items(), start, strict=True):
            parameter.data = parameter.data.where(mask, values)
    exported = load(tmp_path / "run/hf")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    for mask, ours, values in zip(masks.values(), exported.parameters(), start, strict=True):
        assert torch.equal(ours[~mask], values[~mask])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf").encode("<b>")[-1] == OLD + 1

    checkpoint = tmp_path / "run/checkpoints/step-000005"
    stored = sum(math.prod(box.sizes) for each in read_index(checkpoint).values() for box in each)
    assert stored == 3 * sum(int(mask.sum()) for mask in masks.values())
    export_checkpoint(checkpoint, tmp_path / "again", tmp_path / "cache")
    torch.testing.assert_close(
        runs.weights(tmp_path / "again"), runs.weights(tmp_path / "run/hf"), atol=0, rtol=0
    )
    with pytest.raises(NemoLiteError, match=r"invariant has changed: model\.freeze"):
        runs.train(tmp_path / "run", "resume=auto", *overrides, "model.freeze=[lm_head.*]")


def test_lora_trains_only_the_new_rows_and_so_does_a_run_that_goes_on(tmp_path, capsys):
    base = make_model(tmp_path / "base", tie_word_embeddings=False)
    data, _ = rows_with_new_tokens(tmp_path)
    lora = data, "peft=lora", "model.freeze=[*.k_proj.*]"
    first = hop(tmp_path / "run", [TP, ONE], f"model.path={base}", TOKENS, *lora)
    runs.assert_same_run(tmp_path / "run", first, 1e-5)
    second = runs.train(tmp_path / "second", f"model.path={first / 'adapter'}", *lora).output_dir
    said = " ".join(capsys.readouterr().out.split())
    assert "vLLM refuses its adapter" in said and f"To talk to it: nemo-lite chat {second}" in said
    before = grown(base).state_dict()
    for folder in first, second:
        after = runs.weights(folder / "hf")
        for name in EMBEDDING, HEAD:
            assert (after[name] != before[name]).any(1).nonzero().flatten().tolist() == [OLD, OLD + 1]
        assert all(torch.equal(after[name], before[name]) for name in after if "k_proj" in name)
        assert_same_logits(
            peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter"), load(folder / "hf")
        )
        before = after


def test_verify_plan_and_the_optimizer_know_of_them(tmp_path, capsys):
    overrides = f"{TOKENS} model.freeze=[model.embed_tokens.*,*.k_proj.*] precision=fp32"
    check, seen = parity.prepare(tmp_path, "dpo", overrides), []
    count = runs.At(
        1, lambda module: seen.extend(shard.moments for shard in module.engine.optimizer.shards())
    )
    parity.assert_matches(parity.run_checks({"frozen": check}, count)["frozen"], 1e-5)
    shapes = check.prepared.architecture.shapes(None)
    trained = 2 * 64 + sum(
        math.prod(shape) for name, shape in shapes.items() if name != EMBEDDING and "k_proj" not in name
    )
    moments = sum(moment.numel() for of_shard in seen for moment in of_shard.values())
    padding = check.hardware.layout.padded_vocab(OLD + 2) - (OLD + 2)  # The trained head has these rows too.
    assert moments == 2 * (trained + padding * 64)
    packing = check.prepared.packing(check.hardware.runtime, check.hardware.layout, None)
    peak = check.prepared.peak(check.hardware.runtime, packing, [0])
    assert peak.items["Optimizer state"] == pytest.approx(4 * moments, rel=1e-3)
    assert cli.main(["plan", f"model.path={tmp_path / 'model'}", *overrides.split()]) == 0
    shown = capsys.readouterr().out
    assert f"{trained:,} values trained" in shown and "model.new_tokens adds 2 token(s), from id 261" in shown
    assert "values of 3 tensor(s) as they are" in shown


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.freeze=[embed_tokens]", "embed_tokens matches no tensor"),
        ("model.freeze=[*]", "leaves nothing to train"),
        (f"{TOKENS} model.freeze=[*embed*] peft=lora peft.modules_to_save=[embed_tokens]", "cannot be both"),
    ],
)
def test_refusals(tmp_path, overrides, message):
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path, *overrides.split())


def test_a_trained_token_that_looks_untrained_is_learned_or_refused(tmp_path):
    base = make_model(tmp_path / "base", tie_word_embeddings=False)
    tensors = runs.weights(base)
    added = [token["id"] for token in json.loads((base / "tokenizer.json").read_text())["added_tokens"]]
    tensors[EMBEDDING][[70, 71]] = 0
    tensors[HEAD][added[0]] = tensors[HEAD][added[1]] + 1e-4
    save_file(tensors, base / "model.safetensors")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": [71], "completion": [70, 72, added[0], added[2]]}])
    common = f"model.path={base}", f"data.train={rows}", "peft=lora", "trainer.max_steps=1"
    after = runs.weights(train(tmp_path / "lora", *common, "optim.schedule=constant").hf_dir)
    for name, rows in {EMBEDDING: [[70]], HEAD: [[added[0]]]}.items():
        assert (after[name] != tensors[name]).any(1).nonzero().tolist() == rows
    with pytest.raises(NemoLiteError, match=r"1 token\(s\) that look untrained in lm_head"):
        train(tmp_path / "frozen", *common, "model.freeze=[lm_head.*]")
