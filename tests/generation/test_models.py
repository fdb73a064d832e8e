"""The live weights generate what transformers does, for every family and in every layout."""

import functools
import tempfile
from pathlib import Path

import pytest

from tests.any_model.families import make_family
from tests.generation.checks import assert_equals_transformers, generated, token_ids
from tests.models import FAMILIES, make_model

_SCRATCH = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def on_one_rank(family):
    folder = Path(_SCRATCH().name) / family
    depth = {"num_hidden_layers": 4} if family == "deepseek_v3" else {}  # An interleaved pipeline runs it.
    model = make_model(folder / "model", **FAMILIES.get(family, {}) | depth)
    return model, *generated(folder, model)


@pytest.mark.parametrize("family", ["llama", *FAMILIES])
def test_replies_and_log_probabilities_are_those_of_transformers(family):
    assert_equals_transformers(*on_one_rank(family)[1:])


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("gemma4_text", 4, "tp=2 pp=2"),
        ("qwen3_5_moe_text", 4, "tp=2 cp=2 ep=2"),
        ("glm4_moe_lite", 2, "gtp=2"),
        ("deepseek_v3", 4, "tp=2 pp=2 vpp=2"),
        ("gpt_oss", 2, "expert_tp=2"),
        ("llama", 4, "gtp=2 overlap_param_gather=true overlap_grad_reduce=true"),
        ("llama", 2, "tp=2 sequence_parallel=false"),
    ],
)
def test_every_layout_draws_the_same_samples(tmp_path, family, ranks, layout):
    model, expected, _ = on_one_rank(family)
    overrides = [f"trainer.devices={ranks}", *(f"parallel.{each}" for each in layout.split())]
    results, exported = generated(tmp_path, model, *overrides)
    assert token_ids(results) == token_ids(expected)
    assert_equals_transformers(results, exported)


def test_transformers_layers_draw_the_same_samples(tmp_path):
    model, expected, _ = on_one_rank("llama")
    results, _ = generated(tmp_path, model, "model.backend=transformers", "trainer.devices=2")
    assert token_ids(results) == token_ids(expected)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", "model.quantize=nf4"), ("qwen3_moe", ""), ("deepseek_v3", ""), ("olmoe", ""), ("minimax", "")],
)
def test_adapters_take_part(tmp_path, family, overrides):
    is_ours = family in ("llama", *FAMILIES)
    model = on_one_rank(family)[0] if is_ours else make_family(tmp_path / "model", family)
    results, exported = generated(tmp_path, model, "peft=lora", *overrides.split())
    assert_equals_transformers(results, exported)
