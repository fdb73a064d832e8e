"""Each Triton kernel of generation against its twin in plain torch: interpreted, and on a GPU."""

from contextlib import nullcontext

import pytest
import torch

from nemo_lite.backends import torch_decoding
from nemo_lite.backends.base import PagedKeys
from nemo_lite.config.schema import GenerateSettings
from nemo_lite.families.layers import Attention, LatentAttention, Rope, Scores
from nemo_lite.generation.inputs import PARTS, POSITION, SEAT, START, Inputs, Tiling
from nemo_lite.generation.pages import CacheSize, Pace
from nemo_lite.generation.requests import Decoding, Request
from nemo_lite.generation.scheduler import Result, Scheduler
from tests.backends.interpreter import interpreted, kernels


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with interpreted() if request.param == "cpu" else nullcontext():
        yield request.param


def latent(heads, size, pairs):
    sizes = {"query_rank": None, "latent_dim": size, "value_head_dim": 16}
    return LatentAttention(heads, heads, 2 * pairs + 16, Rope((1.0,) * pairs), **sizes, is_interleaved=True)


@pytest.mark.parametrize(
    "kind",
    [
        Attention(2, 1, 128, Rope(())),
        Attention(6, 2, 24, Rope(()), Scores(0.3, window=21, has_sinks=True)),
        Attention(2, 1, 512, Rope(()), Scores(window=40)),
        latent(5, 24, 4),
        pytest.param(latent(40, 512, 32), marks=pytest.mark.gpu),  # Its heads take two programs.
    ],
    ids=lambda kind: f"{type(kind).__name__}-{kind.cached_value_dim}",
)
def test_attention_over_the_cache(device, kind):
    """It follows a scheduler through prompts and steps. Every slot that was never written holds a NaN."""
    on_gpu, heads, scores = device == "cuda", kind.heads, kind.scores
    (((planes, kv_heads, _, size), _),) = kind.cache_shapes(1, 1)
    dtype, tolerance = (torch.bfloat16, 2e-2) if on_gpu else (torch.float32, 1e-5)
    pace, lengths = (Pace(64, 700, 1, 8), (1500, 3, 130)) if on_gpu else (Pace(16, 30, 1, 8), (50, 2))
    requests = [Request([n] * length, 2, (n,)) for n, length in enumerate(lengths) for _ in range(3 - n)]
    room = CacheSize.fit(requests, pace, {kind: 1}, 0, 1e9, None)
    scheduler = Scheduler(dict(enumerate(requests)), Decoding(GenerateSettings()), room, pace)
    cache = torch.full(
        (planes, kv_heads, room.pages[kind] * pace.page, size), torch.nan, device=device, dtype=dtype
    )
    cache[:, :, : pace.page] = 0
    twin, sinks = cache.float().clone(), torch.randn(heads, device=device) if scores.has_sinks else None
    while not scheduler.is_done:
        work = scheduler.next_work()
        tiling, count = Tiling.of(kind, 1, 3 if work.steps else None), sum(each.count for each in work.pieces)
        inputs = Inputs.of(work, [tiling], pace.page, count + 1)
        fields, table = inputs.per_token.to(device), torch.tensor(scheduler.pages.tables[kind], device=device)
        indices = fields[POSITION] - fields[START]
        slots = table[fields[SEAT], indices // pace.page] * pace.page + indices % pace.page
        places = table, inputs.tiles[0].to(device), fields[PARTS], fields[POSITION], slots
        paged = PagedKeys(*places, pace.page, tiling.queries, tiling.parts, [])
        counts, no_value = (heads, *[kv_heads] * planes), [None] * (2 - planes)
        qkv = [torch.randn(count + 1, n, size, device=device, dtype=dtype) for n in counts]
        qkv[0] *= (kind.head_dim / size) ** 0.5  # A latent is wider than the head that gives the scale.
        found = kernels.cached_attention.attend_cached(*qkv, *no_value, cache, paged, kind, sinks)
        expected = torch_decoding.attend_cached(
            *(x.float() for x in qkv), *no_value, twin, paged, kind, sinks
        )
        torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)
        scheduler.record(work, Result([[[1], [0.0], [0.0]]] * count))
    torch.testing.assert_close(cache.float(), twin, atol=0, rtol=0, equal_nan=True)


def test_a_step_of_the_delta_rule(device):
    query, key = torch.nn.functional.normalize(torch.randn(2, 3, 2, 24, device=device), dim=-1)
    value, (decays, writes) = torch.randn(3, 4, 40, device=device), torch.rand(2, 3, 4, device=device)
    states, seats = torch.randn(6, 4, 24, 40, device=device), torch.tensor([4, 0, 2], device=device)
    inputs, twin = (query, key, value, decays.log(), writes), states.clone()
    found = kernels.delta_step.delta_step(*inputs, states, seats)
    torch.testing.assert_close((found, states), (torch_decoding.delta_step(*inputs, twin, seats), twin))


@pytest.mark.parametrize(("temperature", "floor"), [(0, None), (0.7, None), (1.5, 6.0)])
def test_drawing_tokens(device, temperature, floor):
    rows = 200 if device == "cuda" else 12
    logits = (3 * torch.randn(rows, 5008, device=device))[:, :5003]
    logits[0, [70, 4100]] = 40  # Of two that tie, greedy takes the first.
    logits[1, 3000] = torch.nan
    keys, counts = torch.randint(2**31, (2, rows), device=device), torch.arange(rows, device=device)
    inputs = logits, None if floor is None else logits.new_full((rows,), floor), keys, counts, temperature
    (tokens, log_probs, entropies), twin = kernels.draw.draw(*inputs), torch_decoding.draw(*inputs)
    assert log_probs[1].isnan() and 0 <= tokens[1] < 5003
    assert torch.equal(tokens[counts != 1], twin[0][counts != 1])
    torch.testing.assert_close(log_probs, twin[1], atol=1e-5, rtol=0, equal_nan=True)
    torch.testing.assert_close(entropies[counts != 1], twin[2][counts != 1], atol=2e-5, rtol=0)
