"""Saved in one layout, resumed in another: the losses and final weights of one unbroken rank."""

import pytest
import torch

from nemo_lite.checkpoint.index import read_index
from nemo_lite.checkpoint.tensors import stored_weights
from nemo_lite.checkpoint.to_hf import export_checkpoint
from tests.models import FAMILIES, make_model, metric_lines
from tests.run.runs import assert_same_run, preempt, train, unbroken, weights

ONE, DP = [], ["trainer.devices=2"]
TP, PP, CP, GTP = ([*DP, f"parallel.{axis}=2"] for axis in ("tp", "pp", "cp", "gtp"))
OVERLAP = [*DP, "parallel.overlap_grad_reduce=true", "parallel.overlap_param_gather=true"]
TP_GTP = ["trainer.devices=4", "parallel.tp=2", "parallel.gtp=2"]


def hop(folder, layouts, *overrides, task="sft"):
    """One step in each layout, and in the last one two."""
    overrides = (*overrides, f"trainer.max_steps={len(layouts) + 1}")
    for step, layout in enumerate(layouts[:-1], 1):
        preempt(folder, step, *overrides, *layout, task=task)
    train(folder, "resume=auto", *overrides, *layouts[-1], task=task)
    return unbroken(*overrides, task=task)


def test_every_axis_to_and_from_another(tmp_path):
    model = make_model(tmp_path / "model", model_type="qwen2", tie_word_embeddings=True)
    layouts = [TP, PP, GTP, CP, OVERLAP, TP_GTP, ["trainer.devices=3", "data.padding_free=false"], ONE]
    expected = hop(tmp_path / "run", layouts, f"model.path={model}", "optim.weight_decay=0.1")
    assert_same_run(tmp_path / "run", expected, 1e-5)


def test_to_and_from_an_interleaved_pipeline(tmp_path):
    """Its last two steps are interleaved too, as DDP overlaps its reductions only from the second on."""
    model = make_model(tmp_path / "model", **FAMILIES["deepseek_v3"] | {"num_hidden_layers": 5})
    interleaved = ["parallel.pp=2", "parallel.vpp=2", "data.micro_batch_size=1"]
    layouts = [[*DP, *interleaved], ONE, ["trainer.devices=4", *OVERLAP[1:], *interleaved]]
    assert_same_run(tmp_path / "run", hop(tmp_path / "run", layouts, f"model.path={model}"), 1e-5)


def test_a_head(tmp_path):
    assert_same_run(tmp_path, hop(tmp_path, [TP, PP, ONE], task="seq_cls"), 1e-5)


def test_lora_stores_only_what_it_trains(tmp_path):
    folder = tmp_path / "run"
    assert_same_run(folder, hop(folder, [TP, OVERLAP, PP], "peft=lora", task="dpo"), 1e-5)
    checkpoint = folder / "checkpoints" / "step-000004"
    keys = read_index(checkpoint)
    assert len(keys) == 3 * 2 * 7 * 2 and all(".lora_" in key for key in keys)
    export_checkpoint(checkpoint, tmp_path / "hf", tmp_path / "cache")
    for part in (".", "adapter"):
        torch.testing.assert_close(
            weights(tmp_path / "hf" / part), weights(folder / "hf" / part), rtol=0, atol=0
        )
    assert weights(folder / "adapter")


def test_bf16_keeps_its_fp32_master_weights(tmp_path):
    assert_same_run(tmp_path / "one", hop(tmp_path / "one", [ONE, ONE], "precision=bf16"))
    # Another layout rounds otherwise, so the state is compared after a resume that takes no step.
    overrides = ["precision=bf16", "trainer.max_steps=3"]
    first, second = (tmp_path / name / "checkpoints" / "step-000003" for name in ("one", "two"))
    train(tmp_path / "two", f"resume={first}", *overrides, *TP)
    masters = dict(stored_weights(first))
    torch.testing.assert_close(dict(stored_weights(second)), masters, rtol=0, atol=0)
    assert not any(torch.equal(value, value.bfloat16().float()) for value in masters.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "layout", "tolerance"),
    [
        (["precision=bf16"], ONE, 1e-3),
        (["precision=fp8", "precision.scaling=delayed"], ONE, 2e-2),
        (["precision=bf16"], ["trainer.devices=[0,0]", "parallel.tp=2"], 1e-2),
    ],
)
def test_on_a_gpu(tmp_path, precision, layout, tolerance):
    """The middle third of the run is in `layout`."""
    model = make_model(tmp_path / "model", hidden_size=256, intermediate_size=512, initializer_range=0.02)
    overrides = [
        f"model.path={model}",
        "trainer.accelerator=gpu",
        "trainer.devices=1",
        "optim.lr=3e-4",
        *precision,
    ]
    preempt(tmp_path / "run", 3, *overrides, "checkpoint.background=true")
    preempt(tmp_path / "run", 5, *overrides, *layout, "checkpoint.background=true")
    train(tmp_path / "run", "resume=auto", *overrides)
    ours, theirs = (
        [line["loss"] for line in metric_lines(each)] for each in (tmp_path / "run", unbroken(*overrides))
    )
    assert theirs[-1] < 0.9 * theirs[0]
    assert ours == pytest.approx(theirs, rel=tolerance)
