"""Loss and gradients against transformers on each row alone, and how the rows were laid out."""

import re
from unittest.mock import Mock

import lightning
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from nemo_lite.model.any_model import functions, mlps
from tests.any_model.families import check_for
from tests.models import metric_lines, train, write_rows
from tests.parity import assert_matches, run_checks
from tests.run.runs import At

TOLERANCE = 2e-5
OPTIONS = {
    "lora": "peft=lora peft.rank=4",
    "nf4": "peft=lora peft.rank=4 model.quantize=nf4",
    "router": "peft.targets=[router,up_proj]",
    "full": "model.recompute=full",
    "first": "model.recompute=1",
    "balance": "model.router_aux_loss_coef=0.5",
    "padded": "data.padding_free=false",
    "one_row": "data.micro_batch_size=1",
    "long": "data.max_length=64",
}
# (task, family and options): why its rows must be padded, if they must.
ON_ONE_RANK = {
    "sft llama": "",
    "kto llama padded": "padding_free",
    "dpo gpt2": "",
    "sft gpt2 nf4": "",
    "reward gpt_neox lora": "",
    "dpo bloom": "attention of their own",
    "sft phi": "",
    "kto phi3 lora first": "",
    "seq_cls olmo2": "",
    "dpo smollm3": "",
    "sft cohere": "",
    "dpo gemma2": "softcap",
    "dpo gemma3": "",
    "dpo gemma4_text full": "",
    "sft gpt_oss nf4 balance": "",
    "dpo olmoe balance full": "",
    "sft olmoe lora router": "",
    "dpo deepseek_v3": "",
    "sft deepseek_v3 nf4 full": "",
    "dpo lfm2": "convolution",
    "sft qwen3_next lora full": "convolution",
    "dpo gpt_oss": "",
    "sft qwen3_vl_moe": "",
    "sft qwen3_vl_moe nf4": "",
    "sft bamba full": "convolution",
    "sft minimax": "recurrence",
    "dpo longrope": "",
    "sft dynamic long": "",
}
ON_TWO_RANKS = ["sft gpt2 one_row", "dpo qwen3_moe balance", "dpo lfm2 lora one_row"]


def prepared(case, folder, ranks=1):
    task, family, *words = case.split()
    budget = "" if "one_row" in words else "data.micro_batch_tokens=128"
    return check_for(
        folder, task, family, " ".join([f"trainer.devices={ranks}", budget, *map(OPTIONS.get, words)])
    )


class Padding(lightning.Callback):
    def on_train_batch_start(self, trainer, module, step, *_):
        self.why = module.engine.network.rows.why_padded
        self.is_packed = step.micro_batches[0].spans.padded_rows is None


@pytest.mark.parametrize("case", ON_ONE_RANK)
def test_gradients_equal_those_of_each_row_alone(case, tmp_path, capsys):
    (report,) = run_checks({case: prepared(case, tmp_path)}, padding := Padding()).values()
    assert_matches(report, TOLERANCE)
    changes_rope = case in ("dpo longrope", "sft dynamic long")  # Their steps have rows that are that long.
    assert padding.is_packed == (not ON_ONE_RANK[case] and not changes_rope), padding.why
    assert re.search(ON_ONE_RANK[case], padding.why)
    assert ("length squared" in capsys.readouterr().err) == (case in ("dpo gemma2", "dpo bloom"))


@pytest.mark.parametrize("case", ["dpo olmoe full", "sft deepseek_v3 padded"])
def test_in_bf16_verify_tells_a_flipped_choice_of_experts_from_a_fault(case, tmp_path):
    task, family, option = case.split()
    sizes = {"initializer_range": 0.03, "num_experts": 32, "n_routed_experts": 32, "topk_group": 2}
    check = check_for(tmp_path, task, family, f"precision=bf16 {OPTIONS[option]}", **sizes)
    (report,) = run_checks({case: check}).values()
    assert_matches(report, 5e-2)
    assert report.passed
    assert report.flips.close > 0


def test_only_a_step_with_a_row_that_changes_rope_is_padded(tmp_path):
    class Forms(lightning.Callback):
        def on_train_batch_start(self, trainer, module, step, *_):
            is_packed.append(step.micro_batches[0].spans.padded_rows is None)

    path = prepared("sft longrope", tmp_path).prepared.settings.model.path
    rows = [{"input_ids": list(range(3, 3 + length))} for length in (9, 20, 40, 9, 28, 7)]
    recipe = [f"model.path={path}", f"data.train={write_rows(tmp_path / 'long.jsonl', rows)}", "optim.lr=0"]
    recipe += ["data.shuffle=false", "data.global_batch_size=2", "trainer.max_steps=3"]
    losses = []
    for name, form in {"padded": ["data.padding_free=false"], "default": []}.items():
        is_packed = []
        train(tmp_path / name, *recipe, *form, callbacks=[Forms()])
        losses.append([line[key] for line in metric_lines(tmp_path / name) for key in ("loss", "grad_norm")])
    assert is_packed == [True, False, True] and losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_data_parallelism_changes_nothing(tmp_path):
    checks = {case: prepared(case, tmp_path / str(at), ranks=2) for at, case in enumerate(ON_TWO_RANKS)}
    for report in run_checks(checks).values():
        assert_matches(report, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "turns", "gates"),
    [("phi3", True, True), ("gemma3", True, True), ("cohere", False, True), ("gpt_neox", True, False)],
)
def test_our_kernels_stand_in_only_where_a_family_computes_the_same(
    family, turns, gates, tmp_path, monkeypatch
):
    """Cohere turns other pairs of values, and GPT-NeoX has no gate."""
    turned, gated = Mock(wraps=functions._turned), Mock(wraps=mlps._gated)
    monkeypatch.setattr(functions, "_turned", turned)
    monkeypatch.setattr(mlps, "_gated", gated)
    forget_the_probes = At(1, lambda _: (turned.reset_mock(), gated.reset_mock()))
    (report,) = run_checks({family: prepared(f"sft {family}", tmp_path)}, forget_the_probes).values()
    assert_matches(report, TOLERANCE)
    assert (turned.called, gated.called) == (turns, gates)


def test_an_mlp_that_clamps_is_left_alone():
    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=500)) * self.up_proj(x))

    config = LlamaConfig(hidden_size=32, intermediate_size=8)
    mlps.fuse_mlps(both := torch.nn.Sequential(LlamaMLP(config), Clamped(config)), None)
    assert ["forward" in vars(each) for each in both] == [True, False]


@pytest.mark.parametrize("case", ["sft olmoe nf4", "sft gpt_oss lora", "dpo olmoe lora full", "sft olmoe"])
def test_stacked_experts_take_our_grouped_product_also_when_recomputed(case, tmp_path, monkeypatch):
    """As on a GPU. An adapted or quantized stack runs again in the backward pass, outside its layer."""
    monkeypatch.setattr("nemo_lite.model.any_model.network.exact_kernels", lambda *_: {})
    monkeypatch.setattr(
        functions._GroupedProduct, "apply", ours := Mock(wraps=functions._GroupedProduct.apply)
    )
    (report,) = run_checks({case: prepared(case, tmp_path)}).values()
    assert_matches(report, TOLERANCE)
    assert ours.called
