"""What a run does when a GPU's micro-batches are too large to fit, or too small for FP8 to pay."""

import lightning
import pytest
import torch

from nemo_lite import NemoLiteError
from nemo_lite.bench.cases import CASES
from nemo_lite.training import datamodule
from tests.models import metric_lines, train, write_rows
from tests.test_plan import planned


class SmallGpu(lightning.Callback):
    """It runs out of memory in the middle of a pass with more tokens than this."""

    def __init__(self, tokens):
        self.tokens = tokens

    def setup(self, trainer, module, stage):
        def check(_layer, _inputs, outputs):
            if len(outputs[0]) > self.tokens:
                raise torch.OutOfMemoryError

        module.model.decoder.layers[0].register_forward_hook(check)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(
        datamodule, "chooses_budget", lambda settings, _: not settings.data.micro_batch_tokens
    )
    monkeypatch.setattr(datamodule, "LEAST_TOKENS", 512)
    monkeypatch.setattr("nemo_lite.memory.budget.LEAST_TOKENS", 512)
    rows = [{"input_ids": [(number * place) % 200 for place in range(250)]} for number in range(1, 9)]
    return f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "trainer.max_steps=2"


def test_the_default_budget_shrinks_until_the_trial_fits_and_the_result_stays(recipe, tmp_path, capsys):
    train(tmp_path / "roomy", *recipe)
    train(tmp_path / "tight", *recipe, callbacks=[SmallGpu(600)])
    assert "micro-batches shrink to 512 tokens" in capsys.readouterr().err
    for roomy, tight in zip(*(metric_lines(tmp_path / name) for name in ("roomy", "tight")), strict=True):
        assert (tight["loss"], tight["grad_norm"]) == pytest.approx((roomy["loss"], roomy["grad_norm"]), 1e-5)


def test_a_budget_that_was_asked_for_is_never_changed(recipe, tmp_path):
    with pytest.raises(NemoLiteError, match=r"Out of memory .* Lower data\.micro_batch_tokens"):
        train(tmp_path / "run", *recipe, "data.micro_batch_tokens=2048", callbacks=[SmallGpu(600)])


@pytest.mark.parametrize(("budget", "warns"), [("null", False), (4096, True)])
def test_fp8_warns_where_the_host_would_be_the_limit(budget, warns, tmp_path, capsys):
    run, _ = planned(*CASES["qwen3-fp8"].write(tmp_path), f"data.micro_batch_tokens={budget}")
    datamodule._report_budget(run.prepared, run.runtime, run.packing)
    assert ("precision=bf16 is probably faster" in capsys.readouterr().err) == warns


def test_on_transformers_layers_the_budget_grows_to_what_a_trial_shows_to_fit(
    recipe, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(datamodule, "_least_gpu_memory", lambda _: 10_000)
    # The trial's 2,000 tokens take 2,000 bytes, and 7,000 are left for them.
    for name, size in {"memory_allocated": 2000, "max_memory_allocated": 4000}.items():
        monkeypatch.setattr(torch.cuda, name, lambda size=size: size)
    train(tmp_path / "run", *recipe, "model.backend=transformers")
    assert capsys.readouterr().out.count("micro-batches grow to 6,144 tokens") == 1
