"""The reference model's numbers, and their cache."""

import math

import lightning
import numpy as np
import pytest
import torch
import transformers

from nemo_lite.data.example import Example, TokenSequence
from tests.models import make_model, metric_lines, train, write_rows
from tests.rows import make_rows


class ReferencePasses(lightning.Callback):
    count = 0

    def on_fit_start(self, trainer, module):
        score = module.engine.score

        def counted(step):
            self.count += module.reference is None
            return score(step)

        module.engine.score = counted


@pytest.fixture
def run(tmp_path):
    make_model(tmp_path / "model")
    make_model(tmp_path / "other", seed=1)
    write_rows(tmp_path / "rows.jsonl", make_rows("dpo", count=12))

    def run(name, *overrides, callbacks=()):
        passes = ReferencePasses()
        recipe = [
            f"model.path={tmp_path}/model",
            f"data.train={tmp_path}/rows.jsonl",
            f"cache_dir={tmp_path}/cache",
        ]
        recipe += ["task=dpo", "data.global_batch_size=4", "trainer.max_steps=2", "optim.lr=1e-3"]
        result = train(
            tmp_path / name, *recipe, "checkpoint.keep_last=0", *overrides, callbacks=[passes, *callbacks]
        )
        return passes.count, [line["loss"] for line in metric_lines(result.output_dir)]

    return run


def test_only_rows_in_use_and_not_yet_cached_are_scored(run):
    passes, losses = run("first")
    assert passes == 2
    assert run("again") == (0, losses)
    assert run("sweep", "loss=ipo", "loss.ld_alpha=0.5", "data.global_batch_size=2")[0] == 0
    assert run("longer", "trainer.max_steps=5")[0] == 1


def test_other_weights_tokens_or_precision_miss_the_cache(run, tmp_path):
    run("first")
    assert run("weights", f"model.path={tmp_path}/other")[0] == 2
    assert run("precision", "precision=bf16")[0] == 2
    write_rows(tmp_path / "rows.jsonl", make_rows("dpo", count=12, seed=1))
    assert run("tokens")[0] == 2


def test_a_damaged_cache_file_is_reported_and_replaced(run, tmp_path, capsys):
    first = run("first")
    (file,) = tmp_path.glob("cache/reference/*/*/*.npy")
    file.write_bytes(file.read_bytes()[:150])
    assert run("again") == first
    assert "is damaged" in capsys.readouterr().err


class EditWeights(lightning.Callback):
    def on_fit_start(self, trainer, module):
        module.model.decoder.final_layernorm.weight.data.mul_(1.5)


def test_weights_that_a_callback_edits_are_the_policy_and_never_the_reference(run):
    _, edited = run("edited", callbacks=[EditWeights()])
    passes, plain = run("plain")
    assert abs(edited[0] - math.log(2)) > 1e-2
    assert passes == 0 and plain[0] == pytest.approx(math.log(2), abs=1e-6)


class ScoreNewRows(lightning.Callback):
    """It asks the reference for rows that no file held, between steps, as a task that generates would."""

    rows = tuple(make_rows("dpo", count=3, seed=5))

    def on_train_batch_end(self, trainer, module, *_):
        def sequence(row, answer):
            tokens = np.frombuffer((row["prompt"] + row[answer]).encode(), np.uint8).astype(np.int32)
            return TokenSequence(tokens, np.arange(len(tokens)) >= len(row["prompt"]))

        examples = [
            Example((sequence(row, "chosen"), sequence(row, "rejected")), len(row["prompt"]), np.zeros(0))
            for row in self.rows
        ]
        step = trainer.train_dataloader.build(examples)
        self.reference, self.policy = (
            score(step).sum(2).tolist() for score in (module.reference, module.engine.score)
        )

    def state_dict(self):
        return {"reference": self.reference, "policy": self.policy} if hasattr(self, "policy") else {}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    ("overrides", "reference"),
    [
        ("peft=lora", "model"),
        ("peft=lora model.reference={folder}/other", "other"),
        ("trainer.devices=2 parallel.gtp=2", "model"),
        (
            "trainer.devices=2 peft=lora",
            "model",
        ),
    ],
)
def test_the_reference_scores_new_rows_while_the_weights_train(run, tmp_path, overrides, reference):
    overrides, scores = ["trainer.max_steps=3", *overrides.format(folder=tmp_path).split()], ScoreNewRows()
    _, losses = run("asking", *overrides, callbacks=[scores])
    assert losses == run("plain", *overrides)[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / reference)

    def log_prob(prompt, answer):
        tokens = torch.tensor(list((prompt + answer).encode()))
        logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum").item()

    expected = [[log_prob(row["prompt"], row[key]) for key in ("chosen", "rejected")] for row in scores.rows]
    assert np.allclose(scores.reference, expected, rtol=1e-5)
    assert not np.allclose(scores.policy, expected, rtol=1e-4)
