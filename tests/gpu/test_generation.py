"""Generation in bf16, on the kernels and in CUDA graphs. The second step has changed the weights."""

import pytest
import torch

from tests.generation.checks import Generate, generated, load_reference, reference_log_probs
from tests.models import FAMILIES, make_model

pytestmark = pytest.mark.gpu
PROMPTS = [[(7 * length + 3 * i * i) % 250 for i in range(length)] for length in (1, 70, 300, 9)]
CALL = {"temperature": 1.0, "samples": 3, "max_new_tokens": 70}
WIDE = {"hidden_size": 128, "max_position_embeddings": 1024}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", "model.backend=torch"),
        ("llama", "model.backend=te"),
        ("llama", "precision=fp8"),
        ("llama", "peft=lora model.quantize=nf4"),
        ("llama", "model.backend=transformers"),
        ("llama", "trainer.devices=[0,0] parallel.tp=2"),
        ("llama", "trainer.devices=[0,0] parallel.pp=2"),
        ("llama", "trainer.devices=[0,0] parallel.gtp=2"),
        ("qwen3_moe", "trainer.devices=[0,0] parallel.ep=2"),
        ("qwen3_moe", "peft=lora"),
        ("gpt_oss", ""),
        ("gemma4_text", ""),
        ("qwen3_5_text", ""),
    ],
)
def test_log_probabilities_are_within_twice_transformers_own_error(tmp_path, family, overrides, monkeypatch):
    config = FAMILIES.get(family, {}) | WIDE | (DELTA if family == "qwen3_5_text" else {})
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph)))
    given = ["trainer.accelerator=gpu", "trainer.devices=1", *overrides.split()]
    model = make_model(tmp_path / "model", **config)
    (results,), exported = generated(tmp_path, model, *given, calls=[CALL], prompts=PROMPTS, pace=None)
    assert bool(replays) == ("parallel" not in overrides and "transformers" not in overrides)

    def by_transformers(folder, dtype):
        reference, parts = load_reference(folder, dtype).cuda(), []
        for prompt, samples in zip(PROMPTS, results, strict=True):
            for each in samples:
                log_probs = reference_log_probs(reference, prompt, each, 1)
                parts.append(log_probs[range(len(log_probs)), each["token_ids"]])
        return torch.cat(parts)

    ours = torch.tensor([value for samples in results for each in samples for value in each["log_probs"]])
    exact, rounded = (by_transformers(exported, dtype) for dtype in (torch.float32, torch.bfloat16))
    bound = 2 * (rounded - exact).norm()
    print(f"CHECKED {family} {overrides}: {(ours - exact).norm():.4f} of {bound:.4f}, {len(ours)} tokens")
    assert (ours - exact).norm() < bound < (by_transformers(model, torch.float32) - exact).norm()


def test_the_cache_is_given_back(tmp_path):
    held = []

    class Watch(Generate):
        def on_train_batch_end(self, *arguments):
            for _ in range(3):
                super().on_train_batch_end(*arguments)
                held.append(torch.cuda.memory_allocated())

    model, given = make_model(tmp_path / "model", **WIDE), ["trainer.accelerator=gpu", "trainer.devices=1"]
    generated(tmp_path, model, *given, calls=[CALL], prompts=PROMPTS, pace=None, callback=Watch)
    assert held[0] == held[1] == held[2]
