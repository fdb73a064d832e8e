"""torch's attention and the delta rule against their definitions in float64, past their blocks' edges."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.families.layers import Attention, DeltaNet, Rope, Scores
from tests.backends.interpreter import torch_attention, torch_delta_net

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_same_gradients(ours, exact, inputs, tolerance):
    results = []
    for function, leaves in ((ours, inputs), (exact, [each.double() for each in inputs])):
        leaves = [each.detach().requires_grad_() for each in leaves]
        result = function(*leaves)
        upstream = torch.arange(result.numel(), device=result.device).sin().bfloat16().view_as(result)
        results.append((result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))))
    errors = [
        ((found - wanted).norm() / wanted.norm()).item() for found, wanted in zip(*results, strict=True)
    ]
    assert max(errors) < tolerance and not any(map(torch.isnan, torch.tensor(errors))), errors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (None, True), (20, False), (20, True)])
def test_attention_with_windows_and_sinks(device, window, has_sinks):
    torch.manual_seed(0)
    lengths = [(1, 1), (300, 300), (270, 290)]  # The last span continues a shared prompt.
    queries, keys = zip(*lengths, strict=True)
    bounds = [torch.tensor([0, *sizes], device=device).cumsum(0).int() for sizes in (queries, keys)]
    spans = SimpleNamespace(
        lengths=lengths, query_bounds=bounds[0], key_bounds=bounds[1], longest_slot=300, padded_rows=None
    )
    kind = torch_attention.PlainAttention if device == "cpu" else torch_attention.FlashAttention
    one_rank = SimpleNamespace(cp=SimpleNamespace(size=lambda: 1))
    kernel = kind(Attention(4, 2, 64, Rope(()), Scores(0.2, window, has_sinks)), None, one_rank)

    def exact(query, key, value, sinks=None):
        results = []
        for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
            places = torch.arange(len(k), device=device)
            ago = places[-len(q) :, None] - places
            scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * 0.2
            weights = scores.exp() * ((ago >= 0) & (ago < (window or len(k))))
            totals = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
            results.append(torch.einsum("hqk,khd->qhd", weights / totals, v.repeat_interleave(2, 1)))
        return torch.cat(results).flatten(1)

    shapes = [(sum(queries), 4, 64), (sum(keys), 2, 64), (sum(keys), 2, 64), *[(4,)] * has_sinks]
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    assert_same_gradients(lambda q, k, v, *sinks: kernel(q, k, v, spans, *sinks), exact, inputs, tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_the_delta_rule_is_its_recurrence_in_each_sequence(device):
    torch.manual_seed(0)
    sizes, (key_heads, heads, size) = [1, 64, 65, 150], (2, 4, 8) if device == "cpu" else (16, 32, 128)
    spans = SimpleNamespace(lengths=[(n, n) for n in sizes], key_index=None, key_places=None)
    sequences, rule = WholeSequences.of(spans, 1, torch.device(device)), torch_delta_net.PLAIN_DELTA_RULE
    if device == "cuda":
        from nemo_lite.backends.kernels.delta_rule import fastest_delta_rule

        rule = fastest_delta_rule(DeltaNet(key_heads, heads, size, size, 4))
        assert rule is not torch_delta_net.PLAIN_DELTA_RULE

    def exact(query, key, value, log_decays, writes):
        query, key, results = query.repeat_interleave(2, 1), key.repeat_interleave(2, 1), []
        for token, position in enumerate(sequences.positions.tolist()):
            if position == 0:
                state = value.new_zeros(heads, size, size)
            state = state * log_decays[token, :, None, None].exp()
            error = value[token] - (key[token, :, None] @ state)[:, 0]
            state = state + key[token, :, :, None] * (writes[token, :, None] * error)[:, None]
            results.append((query[token, :, None] @ state)[:, 0] / size**0.5)
        return torch.stack(results)

    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    with torch.device(device):
        query, key = F.normalize(torch.randn(2, sum(sizes), key_heads, size), dim=3).to(dtype)
        value, writes = (
            torch.randn(sum(sizes), heads, size).to(dtype),
            torch.rand(sum(sizes), heads).to(dtype),
        )
        log_decays = -torch.rand(sum(sizes), heads) * torch.logspace(-3, 1, heads)
    inputs = [query, key, value, log_decays, writes]
    assert_same_gradients(lambda *each: rule.run(*each, sequences), exact, inputs, tolerance)
