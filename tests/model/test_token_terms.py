"""SFT's weights and token losses, from a data file to the gradients, against a few lines of transformers."""

import pytest
import torch
import transformers

from nemo_lite import NemoLiteError
from nemo_lite.backends.runtime import import_megatron
from tests.models import make_model, train, write_rows
from tests.parity import GradientRecorder

ROWS = [
    {"prompt": [5, 6, 7], "completion": [8, 9], "importance": 2.5},
    {"prompt": [10], "completion": [11, 12, 13, 14, 15], "importance": 0.25},
    {"prompt": [16, 17], "completion": [18], "importance": 1},
]


class Focal(torch.nn.Module):
    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def forward(self, targets):
        return (
            -(self.gamma * torch.log1p(-targets.policy.exp())).exp() * targets.policy * (targets.tokens != 12)
        )


class Mean(torch.nn.Module):
    def forward(self, targets):
        return -targets.policy.mean()


LOSSES = {
    "loss=nll": lambda log_probs, tokens: -log_probs,
    "loss=dft": lambda log_probs, tokens: -log_probs * log_probs.exp().detach(),
    f"loss._target_={__name__}.Focal +loss.gamma=200": (
        lambda log_probs, tokens: -((1 - log_probs.double().exp()) ** 200) * log_probs * (tokens != 12)
    ),
}


@pytest.fixture
def recipe(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    paths = [f"model.path={make_model(tmp_path / 'model')}", f"data.train={rows}", f"data.val={rows}"]
    return [*paths, "+data.columns.weight=importance", "trainer.max_steps=1", "checkpoint.keep_last=0"]


@pytest.mark.parametrize("loss", LOSSES)
def test_weighted_token_losses_equal_transformers(tmp_path, recipe, loss):
    model, total = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), 0
    for row in ROWS:
        tokens, start = torch.tensor(row["prompt"] + row["completion"]), len(row["prompt"])
        log_probs = (
            model(tokens[None]).logits[0, start - 1 : -1].log_softmax(1).gather(1, tokens[start:, None])
        )
        total = total + row["importance"] * LOSSES[loss](log_probs[:, 0], tokens[start:]).sum()
    expected = total / sum(row["importance"] * len(row["completion"]) for row in ROWS)
    expected.backward()

    recipe += [*loss.split(), "data.micro_batch_size=2", "optim.lr=0"]
    metrics = train(tmp_path / "run", *recipe, callbacks=[ours := GradientRecorder()]).metrics
    assert [metrics["loss"], metrics["val_loss"]] == pytest.approx([expected.item()] * 2, rel=1e-5)
    for name, parameter in model.named_parameters():
        assert (ours.gradients[name] - parameter.grad).norm() < 1e-5 * parameter.grad.norm(), name


def test_a_token_loss_computes_the_logits_once(tmp_path, recipe, monkeypatch):
    class Counting(GradientRecorder):
        def on_train_batch_start(self, *_):
            passes.clear()

        def on_before_optimizer_step(self, *_):
            self.count = len(passes)

    import_megatron()
    from nemo_lite.model.log_probs import LocalWeight

    passes, chunks = [], LocalWeight.chunks
    monkeypatch.setattr(LocalWeight, "chunks", lambda *args: passes.append(1) or chunks(*args))
    train(tmp_path / "run", *recipe, "loss=dft", callbacks=[counting := Counting()])
    assert counting.count == 1


def test_a_token_loss_that_reduces_is_refused(tmp_path, recipe):
    with pytest.raises(NemoLiteError, match="one loss for each target token"):
        train(tmp_path / "run", *recipe, f"loss._target_={__name__}.Mean")
