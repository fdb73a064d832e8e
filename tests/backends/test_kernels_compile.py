"""The interpreter accepts more than the compiler does, and the compiler needs no GPU."""

import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from nemo_lite.backends.base import AdamStep, AdamTensors, HeadNorms, PagedKeys, Rows
from nemo_lite.backends.kernels.ahead import compiling_only
from nemo_lite.backends.master import Master
from nemo_lite.backends.torch_divergence import Logits
from nemo_lite.families.layers import SWIGLU, Activation, Attention, LatentAttention
from tests.backends.interpreter import CALLED_BY_KERNELS, attention, divergence, every_kernel, kernels

# Each card's compute capability, and the KiB of shared memory that a program may use there.
CARDS = {"ampere": (80, 163), "ada": (89, 99), "hopper": (90, 227), "blackwell": (100, 227)}


@pytest.fixture
def compiled(card, monkeypatch, tmp_path):
    """In place of running, each launch is compiled for the card and noted here."""
    facts = {
        "max_shared_mem": CARDS[card][1] * 1024,
        "multiprocessor_count": 132,
        "capability": CARDS[card][0],
    }
    monkeypatch.setattr(kernels.tiles, "_card", lambda: facts)
    kernels.experts._tiles.cache_clear()
    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", CARDS[card][0], 32),
    )
    launch, binaries = triton.JITFunction.run, []

    def compile_only(*args, warmup, **kwargs):
        binaries.append(launch(*args, warmup=True, **kwargs))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    yield binaries
    kernels.experts._tiles.cache_clear()


def launch_all(tokens, card):
    """At the benchmark's widths."""

    def bf16(*shape):
        return torch.zeros(*shape, dtype=torch.bfloat16, requires_grad=True)

    turning, results = torch.zeros(2, tokens, 32), []
    for places in (None, torch.zeros(tokens, dtype=torch.int64)):
        spans = SimpleNamespace(key_places=places, next_copies=places)
        results += kernels.rope.split_and_rotate(bf16(tokens, 48, 64), 8, *turning, spans, None)
        results += kernels.rope.split_and_rotate(
            bf16(tokens, 32, 128), 8, *turning, spans, HeadNorms(bf16(128), bf16(128), 1e-6)
        )
    parts = bf16(tokens, 16, 192), bf16(tokens, 16, 256), bf16(tokens, 64)
    results += kernels.latent_heads.join_latent_heads(*parts, *turning, True, spans)
    for size in attention.TILES if CARDS[card][0] >= 90 else [128]:  # Older cards do not run this kernel.
        shapes = [(16, 192), (16, 192), (16, 128)] if size == 192 else [(32, size), (8, size), (8, size)]
        heads = (bf16(tokens, *shape) for shape in shapes)
        results.append(attention.attend(*heads, SimpleNamespace(lengths=[(tokens, tokens)]), 0.125))
    for quantize in (None, lambda values, _: values):
        results.append(kernels.activation.glu(bf16(tokens, 1, 16384), SWIGLU, quantize, quantize))
    hidden, norm = bf16(tokens, 1, 2048), SimpleNamespace(weight=bf16(2048), eps=1e-5, is_centred=True)
    results += kernels.norm._Norm.apply(hidden, norm.weight, None, norm)
    results.append(kernels.norm._Norm.apply(hidden, norm.weight.detach(), hidden, norm))
    results.append(kernels.activation.glu_of_parts(bf16(tokens, 8192), bf16(tokens, 8192), SWIGLU))
    results.append(kernels.rope.rotate(bf16(tokens, 24, 128), *turning))
    ends, picks = torch.zeros(2, dtype=torch.int32), torch.zeros(tokens, dtype=torch.int64)
    weighting = Activation(limit=7.0, is_interleaved=True), torch.zeros(tokens, 8), picks, ends
    inner = kernels.activation.weighted_glu(bf16(tokens, 1536), *weighting)
    kernels.activation.weighted_glu_gradients(bf16(tokens, 1536), inner, *weighting)
    heads = kernels.delta_net.convolve(bf16(tokens, 16, 128), bf16(2048, 4), torch.arange(tokens), True)
    results.append(kernels.delta_net.gated_norm(heads, bf16(tokens, 16, 128), bf16(128), 1e-6))
    kernels.experts.sum_rows(bf16(tokens, 2048), torch.zeros(tokens, 8, dtype=torch.int64), ends)
    for count in (tokens, 100 + tokens):  # Few rows have tiles of their own.
        rows, narrow = Rows(bf16(tokens, 2048), picks.new_zeros(count)), bf16(count, 16)
        both = kernels.experts.grouped_product(
            rows, bf16(2, 1536, 2048).mT, ends, (narrow, bf16(2, 16, 1536))
        )
    in_order, odd = Rows(both), Rows(bf16(tokens, 513), rows.tokens)
    for grads, inputs in ((in_order, rows), (rows, in_order), (in_order, in_order), (in_order, odd)):
        total = torch.zeros(2, grads.values.shape[1], inputs.values.shape[1])
        kernels.experts.add_grouped_gradient(total, grads, inputs, ends)
    sum(result.sum() for result in results).backward()
    logits, numbers = bf16(tokens, 128256), torch.zeros(tokens)
    kernels.softmax.log_sum_exp(logits, 128256)
    kernels.softmax.logit_gradients(logits, 128256, numbers, numbers.long(), numbers)
    whole, kind = numbers.long(), Attention(16, 8, 128, None)
    sides = [Logits(logits, numbers, numbers, cap) for cap in (None, 30.0)]
    divergence.sums(*sides, 128000, 0.3)
    divergence.logit_gradients(*sides, 128000, 0.3, numbers, numbers)
    kernels.norm.ResidualNorm.after_sum(norm, hidden, hidden)
    kernels.draw.draw(logits, numbers, torch.stack([whole, whole]), whole, 0.7)
    qkv, tiles = [bf16(tokens, count, 128) for count in (16, 8, 8)], torch.zeros(tokens, 7, dtype=torch.int32)
    for sizes in ((8, 32), (64, 2)):
        paged = PagedKeys(tiles, tiles, whole, whole, whole, 64, *sizes, [])
        kernels.cached_attention.attend_cached(*qkv, bf16(2, 8, tokens, 128), paged, kind, bf16(16))
    latent = LatentAttention(
        128, 128, 192, None, query_rank=None, latent_dim=512, value_head_dim=128, is_interleaved=True
    )
    query, key, _ = kernels.latent_heads.join_latent_heads(
        bf16(tokens, 128, 576), bf16(tokens, 1, 512), parts[2], *turning, True, None
    )
    kernels.cached_attention.attend_cached(query, key, None, bf16(1, 1, tokens, 576), paged, latent, None)
    per_head, states = torch.zeros(2, tokens, 8), torch.zeros(1, 8, 128, 128)
    kernels.delta_step.delta_step(qkv[1], *qkv[1:], *per_head, states, whole)
    shard = AdamTensors(Master(bf16(2**20), torch.zeros(2**20, dtype=torch.int16)), *torch.zeros(3, 2**20))
    narrow = shard._replace(exp_avg=bf16(2**20), exp_avg_sq=bf16(2**20))
    kernels.adam.update([shard, narrow], AdamStep(tokens, 1 / tokens, (0.9, 0.999), 1e-8, 0, tokens))


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_fits_the_card_and_compiles_once_for_all_lengths(card, compiled):
    launch_all(16, card)
    first = list(compiled)
    assert {binary.name for binary in first} == {name for _, name in {*every_kernel()} - {*CALLED_BY_KERNELS}}
    assert [binary.metadata.shared for binary in first if binary.name == "_adam"] == [0, 0]
    assert max(binary.metadata.shared for binary in first) <= CARDS[card][1] * 1024
    for tokens in (1, 23):
        compiled.clear()
        launch_all(tokens, card)
        assert compiled == first


@pytest.mark.parametrize("card", ["hopper"])
def test_kernels_that_wait_to_compile_hold_no_memory_and_serve_the_real_launch(compiled, monkeypatch):
    def launch():
        """The query goes to the kernel as a tensor, and the key and value within descriptors."""
        heads = [torch.zeros(16, count, 64, dtype=torch.bfloat16) for count in (4, 2, 2)]
        attention.attend(*heads, SimpleNamespace(lengths=[(16, 16)]), 0.125)
        return [weakref.ref(each.untyped_storage()) for each in heads]

    may_compile, compile_only = threading.Event(), triton.JITFunction.run

    def compile_later(*args, **kwargs):
        may_compile.wait(60)
        compile_only(*args, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", compile_later)
    with compiling_only(-1):  # To torch, a negative number means no GPU.
        held = [each() is not None for each in launch()]
        may_compile.set()
    assert held == [False] * 3
    launch()
    ahead, real = compiled
    assert ahead is real
