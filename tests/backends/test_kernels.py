"""The Triton kernels against plain torch: on a GPU, and in Triton's interpreter on a CPU."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nemo_lite.backends.base import AdamStep, AdamTensors, HeadNorms, Rows
from nemo_lite.backends.master import Master
from nemo_lite.batching.micro_batch import build_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.families.layers import GEGLU, SWIGLU, Activation
from nemo_lite.parallel.layout import Layout
from tests.backends.interpreter import (
    attention,
    interpreted,
    kernels,
    long_spans,
    torch_delta_net,
    torch_layers,
)

CLAMPED = Activation(slope=1.702, up_offset=1.0, limit=1.0, is_interleaved=True)


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param), interpreted() if request.param == "cpu" else nullcontext():
        yield request.param


def assert_same_values_and_gradient(ours, plain, first, *others):
    results = []
    for function in (ours, plain):
        leaf = first.clone().requires_grad_()
        outputs = function(leaf, *others)
        flat = torch.cat(
            [output.flatten() for output in (outputs if isinstance(outputs, tuple) else [outputs])]
        )
        (flat * torch.arange(len(flat)).sin()).sum().backward()
        results.append((flat, leaf.grad))
    torch.testing.assert_close(*results)


def with_shared_prompt(answers, device):
    # A prompt of two tokens, and answers of two tokens, then of one.
    lengths = [4, *[3] * (answers - 1)]
    row = Example(
        tuple(TokenSequence(np.ones(n, np.int32), np.arange(n) > 1) for n in lengths), 2, np.zeros(0)
    )
    with torch.device("cpu"):
        return build_micro_batch([row], [0], Packing(Layout(), True, True, 1, 99), 0).to(torch.device(device))


@pytest.mark.parametrize(
    ("groups", "per_group", "size", "pairs"), [(2, 4, 16, 8), (3, 3, 24, 5), (1, 1, 8, 4)]
)
@pytest.mark.parametrize("answers", [1, 2, 8])
@pytest.mark.parametrize("normed", [None, "plain", "centred"])
def test_split_and_rotate(device, groups, per_group, size, pairs, answers, normed):
    batch = with_shared_prompt(answers, device)
    spans, tokens = batch.spans, len(batch.tokens)
    angles, heads = torch.randn(tokens, pairs), groups * (per_group + 2)

    def with_gains(split_and_rotate, leaf):
        norms = HeadNorms(leaf[0], leaf[1], 0.1, normed == "centred") if normed else None
        return split_and_rotate(
            leaf[2:].view(tokens, heads, size), groups, angles.cos(), angles.sin(), spans, norms
        )

    ours, plain = (partial(with_gains, each.split_and_rotate) for each in (kernels.rope, torch_layers))
    assert_same_values_and_gradient(ours, plain, torch.randn(2 + tokens * heads, size))


@pytest.mark.parametrize(
    ("heads", "key_heads", "plain", "pairs", "value", "is_interleaved", "answers"),
    [
        (2, 2, 16, 4, 16, True, 1),
        (20, 20, 12, 3, 20, False, 3),
        (17, 17, 8, 4, 4, True, 2),
        (5, 1, 24, 4, 0, True, 1),
    ],
)
def test_join_latent_heads(device, heads, key_heads, plain, pairs, value, is_interleaved, answers):
    """The parts are columns of one projection. The last case is that of the cache."""
    batch = with_shared_prompt(answers, device)
    widths = [heads * (plain + 2 * pairs), key_heads * (plain + value), 2 * pairs]
    angles = torch.randn(len(batch.tokens), pairs)

    def from_parts(join, leaf):
        query, expanded, rotary_key = leaf.split(widths, 1)
        parts = query.unflatten(1, (heads, -1)), expanded.unflatten(1, (key_heads, -1)), rotary_key
        return join(*parts, angles.cos(), angles.sin(), is_interleaved, batch.spans)

    ours, twin = (
        partial(from_parts, each.join_latent_heads) for each in (kernels.latent_heads, torch_layers)
    )
    assert_same_values_and_gradient(ours, twin, torch.randn(len(angles), sum(widths)))


@pytest.mark.parametrize(("size", "pairs"), [(16, 8), (24, 5)])
def test_rotate(size, pairs):
    def of_a_projection(rotate, leaf, angles):
        return rotate(leaf[:, 1:4], angles.cos(), angles.sin())

    ours, plain = (partial(of_a_projection, each.rotate) for each in (kernels.rope, torch_layers))
    assert_same_values_and_gradient(ours, plain, torch.randn(4, 5, size), torch.randn(4, pairs))


@pytest.mark.parametrize(("used", "width"), [(5, 24), (2, 1100), (0, 8)])
@pytest.mark.parametrize("activation", [SWIGLU, CLAMPED])
def test_weighted_glu(activation, used, width):
    both, grad, weights = torch.randn(6, 2 * width), torch.randn(6, width), torch.randn(4, 2)
    both[used:], places, ends = torch.nan, torch.randperm(8)[:6], torch.tensor([0, used]).int()
    leaves = both[:used].double().requires_grad_(), weights.double().requires_grad_()
    exact = torch_layers.glu(leaves[0], activation) * leaves[1].view(-1, 1)[places[:used]]
    expected = exact, exact, *torch.autograd.grad(exact, leaves, grad[:used].double())
    result = kernels.activation.weighted_glu(both, activation, weights, places, ends)
    again, for_both, for_weights = kernels.activation.weighted_glu_gradients(
        both, grad, activation, weights, places, ends
    )
    found = result[:used], again[:used], for_both[:used], for_weights
    torch.testing.assert_close(found, [each.float() for each in expected])


@pytest.mark.parametrize(("count", "width"), [(1, 24), (3, 2100)])
@pytest.mark.parametrize("backend", [kernels.experts, torch_layers], ids=["triton", "torch"])
def test_sum_rows_leaves_out_the_unused(backend, count, width):
    rows, places = torch.randn(7, width), torch.randint(9, (6, count))
    expected = F.pad(rows[:5], (0, 0, 0, 4))[places].sum(1)
    rows[5:] = torch.nan
    torch.testing.assert_close(backend.sum_rows(rows, places, torch.tensor([2, 5]).int()), expected)


@pytest.mark.parametrize(
    ("outputs", "inputs", "rank", "counts"),
    [
        (264, 24, 0, [0, 129, 1, 0, 128, 0]),
        (8, 264, 17, [0, 65, 1, 64, 0]),
        (72, 136, 8, [1, 0, 17, *[2] * 9]),
    ],
)
@pytest.mark.parametrize("is_by_token", [False, True])
@pytest.mark.parametrize("backend", [kernels.experts, torch_layers], ids=["triton", "torch"])
def test_the_experts_products_with_some_experts_idle(
    device, backend, is_by_token, outputs, inputs, rank, counts
):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # The interpreter has no bf16 product.
    counts, used = torch.tensor(counts), sum(counts)
    experts, ends = torch.arange(len(counts)).repeat_interleave(counts), counts.cumsum(0).int()

    def draw(*shape):
        return torch.randn(shape).to(dtype)

    def draw_rows(width, is_by_token):
        """With three unused rows, and the values of the others in float64."""
        rows = Rows(draw(used + 3, width), torch.randint(used, (used + 3,)) if is_by_token else None)
        rows.values[used:] = torch.nan
        return rows, (rows.values[rows.tokens] if is_by_token else rows.values)[:used].double()

    (rows, exact_rows), (grads, exact_grads) = (
        draw_rows(inputs, is_by_token),
        draw_rows(outputs, not is_by_token),
    )
    total = torch.randn(len(counts), outputs, inputs)
    exact = total.double().index_add(0, experts, exact_grads[:, :, None] * exact_rows[:, None])
    backend.add_grouped_gradient(total, grads, rows, ends)
    assert_near(total, exact, torch.float32)

    matrices, factors = (
        draw(len(counts), outputs, size).mT if is_by_token else draw(len(counts), size, outputs)
        for size in (inputs, rank)
    )
    narrow, exact_narrow = draw_rows(rank, False)
    exact = (
        torch.cat([exact_rows, exact_narrow], 1)[:, None]
        @ torch.cat([matrices, factors], 1).double()[experts]
    )
    found = backend.grouped_product(rows, matrices, ends, (narrow.values, factors) if rank else None)
    assert_near(found[:used], exact[:, 0], dtype)


def test_the_glu_hands_the_quantizer_the_largest_magnitude():
    def normalize(values, largest):
        return values / largest

    both = torch.randn(3, 1, 2200, requires_grad=True)
    result = kernels.activation.glu(both, SWIGLU, normalize, normalize)
    result.backward(torch.randn_like(result))
    assert result.abs().max() == both.grad.abs().max() == 1


@pytest.mark.parametrize("width", [24, 1100])
@pytest.mark.parametrize("activation", [SWIGLU, GEGLU, CLAMPED])
def test_glu(activation, width):
    both = torch.randn(3, 1, 2 * width)
    assert_same_values_and_gradient(kernels.activation.glu, torch_layers.glu, both, activation)
    if not activation.is_interleaved:
        apart = lambda both, kind: kernels.activation.glu_of_parts(*both.chunk(2, -1), kind)  # noqa: E731
        assert_same_values_and_gradient(apart, torch_layers.glu, both, activation)


@pytest.mark.parametrize(("heads", "size", "normalizes"), [(2, 12, True), (1, 16, False)])
def test_the_convolution_stops_at_the_start_of_each_sequence(device, heads, size, normalizes):
    spans = SimpleNamespace(lengths=[(n, n) for n in (1, 2, 30, 37)], key_index=None, key_places=None)
    with torch.device("cpu"):
        positions = WholeSequences.of(spans, 1, torch.device(device)).positions

    def with_filters(convolve, leaf):
        inputs = leaf[4:, 3:].unflatten(1, (heads, size))  # Its rows lie apart, as in a fused projection.
        return convolve(inputs, leaf[:4, 3:].T, positions, normalizes)

    ours, plain = (partial(with_filters, each.convolve) for each in (kernels.delta_net, torch_delta_net))
    assert_same_values_and_gradient(ours, plain, torch.randn(4 + 70, 3 + heads * size))


def test_the_gated_norm():
    def with_gain(gated_norm, leaf):
        heads, gates = leaf[1:].unflatten(1, (2, 3, 12)).unbind(1)
        return gated_norm(heads, gates, leaf[0, :12], 0.1)

    ours, plain = (partial(with_gain, each.gated_norm) for each in (kernels.delta_net, torch_delta_net))
    assert_same_values_and_gradient(ours, plain, torch.randn(1 + 35, 2 * 3 * 12))


@pytest.mark.parametrize("is_centred", [False, True])
def test_the_closing_norm(monkeypatch, device, is_centred):
    def with_weight(kind, leaf):
        norm = build_norm(kind, monkeypatch, device, 40, torch.float32, is_centred)
        return torch.func.functional_call(norm, {"weight": leaf[0, 0]}, leaf[1:].chunk(2))

    ours, plain = (partial(with_weight, each.ClosingNorm) for each in (kernels.norm, torch_layers))
    assert_same_values_and_gradient(ours, plain, torch.randn(1 + 2 * 3, 1, 40))


def build_norm(kind, monkeypatch, device, width, dtype, is_centred=False):
    config = SimpleNamespace(
        params_dtype=dtype, sequence_parallel=False, layernorm_zero_centered_gamma=is_centred
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "current_device", partial(torch.device, device))
        return kind(config, width, eps=0.01)


@pytest.mark.parametrize("cap", [None, 4.0])
@pytest.mark.parametrize(("width", "real"), [(112, 101), (9008, 9000), (16, 0)])
def test_softmax_leaves_out_the_padding_columns(width, real, cap):
    logits = 5 * torch.randn(4, width)
    exact = logits[:, :real].double()
    expected = (exact if cap is None else cap * torch.tanh(exact / cap)).logsumexp(-1).float()
    torch.testing.assert_close(kernels.softmax.log_sum_exp(logits, real, cap)[0], expected)
    torch.testing.assert_close(
        kernels.softmax.log_sum_exp(logits, real, cap), torch_layers.log_sum_exp(logits, real, cap)
    )
    # The second and third targets are another TP rank's.
    per_target = expected.clamp(min=0) + 1, torch.tensor([3, -7, width + 5, 0]), torch.randn(4)
    torch.testing.assert_close(
        kernels.softmax.logit_gradients(logits.clone(), real, *per_target, cap),
        torch_layers.logit_gradients(logits.clone(), real, *per_target, cap),
    )


def assert_near(ours, exact, dtype):
    """Within one rounding of bf16, or a few of fp32."""
    assert ours.dtype == dtype
    assert (ours - exact).norm() <= {torch.float32: 5e-7, torch.bfloat16: 2**-7}[dtype] * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "width", "is_trained"), [(1, 64, True), (8, 576, True), (5, 2048, False)])
def test_the_norm_adds_the_residuals_gradient(monkeypatch, device, tokens, width, is_trained, dtype):
    monkeypatch.setattr(kernels.norm, "_BACKWARD_PROGRAMS", 3)  # so that they take unequal numbers of tokens
    norm = build_norm(kernels.norm.ResidualNorm, monkeypatch, device, width, dtype).requires_grad_(is_trained)
    norm.weight.data.normal_(1, 0.5)
    hidden = (torch.randn(tokens, 1, width) * torch.rand(tokens, 1, 1)).to(dtype).requires_grad_()
    upstream = torch.randn(tokens, 1, width, 2).to(dtype).unbind(-1)  # strided
    normed, residual = norm(hidden)
    torch.autograd.backward([normed, residual], upstream)

    exact_hidden, exact_weight = (x.detach().double().requires_grad_() for x in (hidden, norm.weight))
    exact = F.rms_norm(exact_hidden, [width], exact_weight, 0.01)
    (exact * upstream[0] + exact_hidden * upstream[1]).sum().backward()
    assert torch.equal(residual, hidden)
    assert_near(normed, exact, dtype)
    assert_near(hidden.grad, exact_hidden.grad, dtype)
    if is_trained:
        assert_near(norm.weight.grad, exact_weight.grad, dtype)


def split(values):
    master = Master(
        torch.empty_like(values, dtype=torch.bfloat16), torch.empty_like(values, dtype=torch.int16)
    )
    master.copy_(values)
    return master


STAYING = AdamStep(1, 0.0, (0.9, 0.9), 1e-8, 0.0, 1.0)


@pytest.mark.parametrize("ours", [kernels.adam.update, torch_layers.adam], ids=["triton", "torch"])
def test_a_weight_and_its_remainder_are_the_master_exactly(ours, device):
    ties = torch.tensor([1 + 2**-8, -1 - 2**-8, 1 + 3 * 2**-8])
    nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)  # As a GPU makes it.
    values = torch.cat([ties, torch.randn(5000) * torch.randn(5000).mul(10).exp(), torch.zeros(1), nan])
    master = split(values)
    for _ in range(2):
        torch.testing.assert_close(master.to(device), values, rtol=0, atol=0, equal_nan=True)
        assert master.weight[:3].tolist() == [1 + 2**-7, -1 - 2**-7, 1 + 2**-6] and master.weight[-1].isnan()
        assert torch.equal(master.weight[3:-1], values[3:-1].bfloat16())
        ours([AdamTensors(master, *torch.zeros(3, len(values)))], STAYING)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ours", [kernels.adam.update, torch_layers.adam], ids=["triton", "torch"])
def test_adam_follows_torchs_in_float64_and_stays_inside_its_shards(ours, dtype):
    options = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": 0.3}
    before, moments = torch.randn(4000), torch.zeros(2, 4000)
    stored = before.clone() if dtype == torch.float32 else split(before)
    exact = before.double().requires_grad_()
    reference = torch.optim.AdamW([exact], **options)
    parts = [slice(3, 40), slice(64, 64 + 2048), slice(2201, 3900)]
    for number, divisor in enumerate([1.0, 7.0, 1.5], 1):
        grads = torch.randn(4000) * 0.1
        exact.grad = grads.double() / divisor
        reference.step()
        shards = [AdamTensors(*(x[part] for x in (stored, grads, *moments))) for part in parts]
        ours(shards, AdamStep(number, grad_divisor=divisor, **options))

    outside, masters = torch.ones(4000, dtype=torch.bool), stored.to(before.device)
    weights = getattr(stored, "weight", stored)
    for part in parts:
        outside[part] = False
        assert_near(masters[part], exact[part], torch.float32)
        assert_near(weights[part], exact[part], dtype)
        for moment, name in zip(moments, ("exp_avg", "exp_avg_sq"), strict=True):
            assert_near(moment[part], reference.state[exact][name][part], torch.float32)
    assert torch.equal(masters[outside], before[outside]) and not moments[:, outside].any()


@pytest.mark.parametrize("ours", [kernels.adam.update, torch_layers.adam], ids=["triton", "torch"])
def test_adam_takes_over_an_edited_weight_and_keeps_the_other_masters(ours, device):
    values = torch.randn(99)
    master = split(values)
    master.weight[::3], master.weight[1::3] = 7.0, 0.0
    ours([AdamTensors(master, *torch.zeros(3, 99))], STAYING)
    sevens, zeros, others = master.to(device).view(-1, 3).T
    assert (master.weight[::3] == 7).all() and (sevens - 7).abs().max() <= 2**-6
    assert not zeros.any() and torch.equal(others, values[2::3])


@pytest.mark.parametrize("ours", [kernels.adam.update, torch_layers.adam], ids=["triton", "torch"])
def test_moments_in_bf16_keep_changes_that_are_below_their_last_bit(ours):
    moments = torch.rand(2, 500).add(0.5).bfloat16() * torch.tensor([[-1], [1]])
    master, before = torch.zeros(500), moments.double()
    for number in range(1, 201):
        ours(
            [AdamTensors(master, master * 0, *moments)],
            AdamStep(number, 1e-3, (0.999,) * 2, 1e-8, 0, 1),
        )
    # Rounded to the nearest, no moment would have decayed.
    ratios = moments / (before * 0.999**200)
    assert (ratios - 1).abs().max() < 0.03 and abs(ratios.mean() - 1) < 0.005


def attend_in_float64(query, key, value, spans):
    contexts, (queries, keys) = [], zip(*spans, strict=True)
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * 0.1
        is_later = torch.arange(len(k)) > torch.arange(len(k) - len(q), len(k))[:, None]
        contexts.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(is_later, -torch.inf).softmax(2), v))
    return torch.cat(contexts).flatten(1)


@pytest.mark.parametrize(
    ("groups", "per_group", "size"),
    [(1, 1, 64), (2, 3, 64), (2, 4, 64), (1, 7, 64), (1, 2, 128), (2, 1, 192), (1, 2, 512)],
)
def test_attention_on_both_sides_of_every_tile_edge(monkeypatch, device, groups, per_group, size):
    # (queries, keys). The last ones continue a shared prompt.
    spans = [(1, 1), (63, 63), (64, 64), (65, 65), (131, 131), (1, 64), (2, 65), (40, 103), (70, 200)]
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # the interpreter has no bf16 product
    queries, keys = map(sum, zip(*spans, strict=True))
    value_size = 128 if size == 192 else size
    shapes = (queries, groups * per_group, size), (keys, groups, size), (keys, groups, value_size)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    upstream = torch.randn(queries, groups * per_group * value_size, 2, dtype=dtype)[..., 0]  # strided
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    exact = attend_in_float64(*exact_inputs, spans)
    expected = exact, *torch.autograd.grad(exact, exact_inputs, upstream.double())

    monkeypatch.setattr(torch, "empty_like", partial(torch.full_like, fill_value=torch.nan))
    runs = []
    for _ in range(1 if device == "cpu" else 2):
        context = attention.attend(*inputs, SimpleNamespace(lengths=spans), 0.1)
        runs.append((context, *torch.autograd.grad(context, inputs, upstream)))
    for ours, exact in zip(runs[0], expected, strict=True):
        assert_near(ours, exact, dtype)
    for again in runs[1:]:
        torch.testing.assert_close(again, runs[0], rtol=0, atol=0)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("is_alone", [False, True])
def test_long_spans_among_short_ones(monkeypatch, device, size, is_alone):
    # Whole spans on the grid and off it, and spans that go on from earlier keys.
    spans = [(3, 3), (256, 256), (301, 301), (5, 70), (270, 811), (256, 512), (1, 1)]
    for name in ("LEAST_QUERIES", "LEAST_KEYS"):
        monkeypatch.setattr(long_spans, name, 128)
    assert [span.shape for span in long_spans.long_spans(spans)] == [
        (0, 256),
        (0, 304),
        (528, 288),
        (256, 256),
    ]
    spans = spans[1:2] if is_alone else spans
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    queries, keys = map(sum, zip(*spans, strict=True))
    shapes = (queries, 4, size), (keys, 2, size), (keys, 2, size)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    upstream, exact_inputs = (
        torch.randn(queries, 4 * size).to(dtype),
        [x.detach().double().requires_grad_() for x in inputs],
    )
    exact = attend_in_float64(*exact_inputs, spans)
    expected = exact, *torch.autograd.grad(exact, exact_inputs, upstream.double())
    monkeypatch.setattr(torch, "empty_like", partial(torch.full_like, fill_value=torch.nan))
    context = attention.attend(*inputs, SimpleNamespace(lengths=spans), 0.1)
    for ours, exact in zip((context, *torch.autograd.grad(context, inputs, upstream)), expected, strict=True):
        assert_near(ours, exact, dtype)


def test_attention_reads_nothing_past_the_end_of_a_span(device):
    dtype, spans = torch.float32 if device == "cpu" else torch.bfloat16, [(5, 5), (3, 3), (70, 70), (4, 4)]
    clean = torch.randn(3, 82, 1, 64, dtype=dtype)
    is_poisoned = torch.tensor([False, True, False, True]).repeat_interleave(torch.tensor([5, 3, 70, 4]))
    results = []
    for inputs in (clean, clean.masked_fill(is_poisoned[:, None, None], torch.nan)):
        context = attention.attend(*inputs.requires_grad_(), SimpleNamespace(lengths=spans), 0.1)
        (grad,) = torch.autograd.grad(context, inputs, torch.ones_like(context))
        results.append((context[~is_poisoned], grad[:, ~is_poisoned]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
