"""`evaluate` gives the metrics that a training run's test gave, and transformers' loss."""

import json

import pytest
import torch
import transformers

from nemo_lite import NemoLiteError, load_config
from nemo_lite.run.supervisor import evaluate
from tests.models import make_model, train, write_rows
from tests.rows import make_rows


def evaluated(out, *overrides):
    evaluate(load_config(["trainer.accelerator=cpu", f"output_dir={out}", *overrides]))
    assert {path.name for path in out.glob("[!.]*")} == {"config.yaml", "metrics.jsonl"}
    return json.loads((out / "metrics.jsonl").read_text())


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "reward", "seq_cls"])
def test_it_repeats_the_test_of_the_run_that_trained_the_model(tmp_path, task):
    base, rows = make_model(tmp_path / "base"), write_rows(tmp_path / "rows.jsonl", make_rows(task))
    common = [f"task={task}", f"data.test={rows}", "data.global_batch_size=4"]
    steps = ["trainer.max_steps=2", "optim.lr=1e-3", "checkpoint.keep_last=0"]
    result = train(tmp_path / "run", *common, f"model.path={base}", f"data.train={rows}", *steps)
    options = {
        "dpo": [f"model.reference={base}", "trainer.devices=2", "parallel.tp=2"],
        "kto": [f"model.reference={base}"],
    }
    metrics = evaluated(tmp_path / "out", *common, f"model.path={result.hf_dir}", *options.get(task, []))
    expected = {name: value for name, value in result.metrics.items() if name.startswith("test_")}
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_the_loss_and_the_token_accuracy_are_those_of_transformers(tmp_path):
    folder = make_model(tmp_path / "model")
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), [5]
    for place in range(9):  # Every third token is the model's first choice, and the others its last.
        logits = model(torch.tensor([ids])).logits[0, -1]
        ids.append(int(logits.argmin() if place % 3 else logits.argmax()))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": ids[:1], "completion": ids[1:]}])
    metrics = evaluated(tmp_path / "out", f"model.path={folder}", f"data.test={rows}")
    loss = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    assert (metrics["test_loss"], metrics["test_token_accuracy"]) == pytest.approx((loss, 1 / 3), rel=1e-5)


@pytest.mark.parametrize(("task", "said"), [("dpo", "Set model.reference"), ("reward", "no trained head")])
def test_metrics_that_mean_nothing_are_warned_of(tmp_path, task, said, capfd):
    rows = write_rows(tmp_path / "rows.jsonl", make_rows(task))
    evaluated(tmp_path / "out", f"task={task}", f"data.test={rows}", "+trainer.limit_test_batches=0.1")
    assert said in capfd.readouterr().err


@pytest.mark.parametrize(
    ("command", "said"),
    [("", "Set data.test"), ("data.test=a data.train=b optim.lr=1", "no use for data.train, optim.lr")],
)
def test_what_it_would_ignore_is_refused(tmp_path, command, said):
    with pytest.raises(NemoLiteError, match=said):
        evaluated(tmp_path / "out", *command.split())
