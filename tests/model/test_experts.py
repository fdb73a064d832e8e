"""Mixtures of experts: idle experts, the routers' metrics, flipped choices, and what is refused."""

import lightning
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_lite import NemoLiteError
from nemo_lite.commands.verify.check import Check
from nemo_lite.launch.hardware import Hardware
from tests.models import FAMILIES, make_model, metric_lines, train, write_rows
from tests.parity import assert_matches, prepare, run_checks
from tests.rows import make_rows
from tests.settings import settings_for

MANY_EXPERTS = FAMILIES["qwen3_moe"] | {
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "initializer_range": 0.03,
}


def test_a_rank_whose_experts_get_no_token_changes_nothing(tmp_path):
    model = make_model(tmp_path / "model", **FAMILIES["gpt_oss"])
    tensors = load_file(model / "model.safetensors")
    for layer in range(2):
        tensors[f"model.layers.{layer}.mlp.router.bias"][2:] = -30  # These are the second rank's experts.
    save_file(tensors, model / "model.safetensors")
    recipe = [f"model.path={model}", "trainer.accelerator=cpu", "trainer.devices=2", "parallel.ep=2"]
    recipe += ["output_dir=unused", "data.global_batch_size=3"]
    checks = {}
    for peft in ("none", "lora"):
        settings = settings_for(*recipe, f"peft={peft}")
        checks[peft] = Check.prepare(settings, Hardware.resolve(settings), tmp_path)
        assert torch.cat(checks[peft].expected_choices).unique().tolist() == [0, 1]
    for report in run_checks(checks).values():
        assert_matches(report, 1e-5)


@pytest.mark.parametrize("layout", ["data.micro_batch_size=1", "data.padding_free=false"])
def test_the_routers_metrics_are_those_of_transformers_on_the_whole_batch(layout, tmp_path):
    model = make_model(tmp_path / "model", **FAMILIES["qwen3_moe"])
    rows = [torch.arange(40 + 7 * number, 60 + 11 * number).tolist() for number in range(3)]
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows])
    recipe = f"model.path={model}", f"data.train={data}", "trainer.max_steps=1", layout
    train(tmp_path / "run", *recipe, "model.router_aux_loss_coef=0.5")
    (line,) = metric_lines(tmp_path / "run")

    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    is_real = ids > 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, router_aux_loss_coef=0.5)(
        ids, is_real.long(), labels=ids.where(is_real, -100), output_router_logits=True
    )
    choices = [logits[is_real.flatten()].topk(2).indices.flatten() for logits in theirs.router_logits]
    loads = torch.stack([each.bincount(minlength=4) for each in choices]).float()
    assert line["router_aux_loss"] == pytest.approx(theirs.aux_loss.item(), rel=1e-5)
    assert line["loss"] == pytest.approx(theirs.loss.item(), rel=1e-5)
    assert line["expert_imbalance"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item())


class ChooseTheWorstExperts(lightning.Callback):
    def on_fit_start(self, trainer, module):
        choose = module.model.decoder.layers[0].mlp.router.choose
        choose.forward = lambda merits, _: merits.topk(choose.chosen, largest=False).indices


def test_verify_tells_a_flipped_choice_in_bf16_from_a_fault(tmp_path):
    check = prepare(tmp_path, "sft", "precision=bf16", MANY_EXPERTS, make_rows("sft", count=24))
    sound, faulty = (run_checks({"": check}, *fault)[""] for fault in ([], [ChooseTheWorstExperts()]))
    assert sound.passed and sound.flips.close > 0
    assert not faulty.passed and faulty.flips.far == faulty.flips.choices / 2


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        (None, "trainer.devices=2 parallel.ep=2", "this model has none"),
        ("mixtral", "trainer.devices=2 parallel.ep=4", "The product may be 1, 2; .* multiple of 4"),
        ("mixtral", "trainer.devices=4 parallel.pp=2 parallel.ep=4", "2 rank.s. of a pipeline stage"),
        ("mixtral", "trainer.devices=6 parallel.ep=3", "4 experts. Here it may be 1, 2"),
        ("mixtral", "trainer.devices=10 parallel.expert_tp=5", "expert width 24. Here it may be 1, 2"),
        ("mixtral", "trainer.devices=2 parallel.tp=2 parallel.sequence_parallel=false", "=true"),
        ("glm4_moe", "model.router_aux_loss_coef=0.1", "no balance loss for glm4_moe"),
        ("qwen3_5_text", "trainer.devices=8 parallel.tp=2 parallel.cp=4", "parallel.cp may be 1, 2"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(family, overrides, message, tmp_path):
    model = make_model(tmp_path / "model", **FAMILIES.get(family, {}))
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path / "run", f"model.path={model}", *overrides.split())
    assert not (tmp_path / "run" / "config.yaml").exists()
