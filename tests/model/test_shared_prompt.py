"""Any number of answers can share one prompt."""

import numpy as np
import pytest
import torch
import transformers

from nemo_lite.batching.step import StepBuilder
from nemo_lite.batching.targets import LOG_PROB_SUMS
from nemo_lite.data.example import Example, TokenSequence
from tests.gpu.test_layouts import MODEL
from tests.models import FAMILIES, make_model, train
from tests.parity import GradientRecorder

ANSWERS = 8
SIGNS = torch.linspace(-1, 2, ANSWERS)


def group(rng, prompt_length):
    prompt = rng.integers(256, size=prompt_length)
    rows = [np.concatenate([prompt, rng.integers(256, size=rng.integers(1, 9))]) for _ in range(ANSWERS)]
    sequences = [TokenSequence(row.astype(np.int32), np.arange(len(row)) >= prompt_length) for row in rows]
    return Example(tuple(sequences), prompt_length, np.zeros(0, np.float32))


GROUPS = [group(np.random.default_rng(length), length) for length in (11, 70)]


class Done(Exception):
    pass


class StepOnGroups(GradientRecorder):
    def on_train_batch_start(self, trainer, module, *_):
        step = StepBuilder(trainer.datamodule._build.packing, 0, 0, lambda _: [], LOG_PROB_SUMS)(GROUPS)
        self.tokens = sum(int(batch.uses.count_nonzero()) for batch in step.micro_batches)
        module.engine.forward_backward(
            step, lambda sums, _: (sums.sum(2) * SIGNS.to(sums.device)).sum(), None
        )
        self.on_before_optimizer_step(trainer, module, None)
        raise Done


def gradients_of_transformers(folder, dtype, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    totals = dict.fromkeys(dict(model.named_parameters()), 0)
    for example in GROUPS:
        for sign, sequence in zip(SIGNS, example.sequences, strict=True):
            tokens, start = torch.tensor(sequence.tokens, device=device).long(), example.prompt_length
            logits = model(tokens[None]).logits[0, start - 1 : -1].float()
            loss = -sign * torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="sum")
            for name, grad in zip(totals, torch.autograd.grad(loss, list(model.parameters())), strict=True):
                totals[name] = totals[name] + grad.float().cpu()
    return totals


@pytest.mark.parametrize(
    ("device", "config", "overrides"),
    [
        ("cpu", {"model_type": "qwen3"}, []),
        ("cpu", FAMILIES["qwen3_5_text"], []),
        ("cpu", {}, ["model.backend=transformers"]),
        pytest.param("cuda", MODEL | {"model_type": "qwen3"}, [], marks=pytest.mark.gpu),
        pytest.param("cuda", MODEL | {"head_dim": 96}, [], marks=pytest.mark.gpu),
    ],
)
def test_eight_answers_give_the_gradients_of_eight_rows(tmp_path, device, config, overrides):
    model, ours = make_model(tmp_path / "model", **config), StepOnGroups()
    if device == "cuda":  # All three models then start from the same weights.
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(model)
    with pytest.raises(Done):
        recipe = [f"model.path={model}", f"trainer.accelerator={device}", "trainer.devices=1", *overrides]
        train(tmp_path / "run", *recipe, "data.val_fraction=0", callbacks=[ours])
    rows = [(len(sequence), each.prompt_length) for each in GROUPS for sequence in each.sequences]
    assert ours.tokens == sum(length - prompt for length, prompt in rows) + 11 + 70

    exact = gradients_of_transformers(model, torch.float32, device)
    rounded = gradients_of_transformers(model, torch.bfloat16, device) if device == "cuda" else None
    for name, expected in exact.items():
        allowed = 2 * (rounded[name] - expected).norm() if rounded else 1e-5 * expected.norm()
        assert (ours.gradients[name] - expected).norm() <= allowed, name
