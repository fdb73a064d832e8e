"""The chunked output layer, over several chunks, against float64."""

from types import SimpleNamespace

import pytest
import torch

from nemo_lite.backends.runtime import import_megatron

import_megatron()
from nemo_lite.backends.torch_layers import torch_backend  # noqa: E402
from nemo_lite.model.log_probs import OutputLayer  # noqa: E402


@pytest.mark.parametrize("known_gradient", [None, -0.25])
@pytest.mark.parametrize("count", [0, 300])
def test_values_and_gradients(count, known_gradient):
    torch.manual_seed(0)
    backend = torch_backend(torch.device("cpu"), torch.float32)
    vocabulary = OutputLayer(
        backend, 101, SimpleNamespace(rank=lambda: 0, size=lambda: 1), chunk_logits=128 * 112
    )
    hidden, weight = torch.randn(count, 8, requires_grad=True), torch.randn(112, 8, requires_grad=True)
    targets, weight.main_grad = torch.randint(101, (count,)), torch.zeros(112, 8)
    upstream = torch.randn(count) if known_gradient is None else torch.full((count,), known_gradient)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        log_probs, is_hit = vocabulary.log_probs(hidden, weight, targets, known_gradient)
    log_probs.backward(upstream)
    assert all(tensor.numel() <= hidden.numel() for tensor in saved)

    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    expected = (exact[0] @ exact[1][:101].T).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    assert torch.equal(is_hit, (exact[0] @ exact[1][:101].T).argmax(1) == targets) and is_hit.any() == bool(
        count
    )
    expected.backward(upstream.double())
    ours = log_probs, hidden.grad, weight.main_grad
    torch.testing.assert_close(ours, tuple(t.float() for t in (expected, exact[0].grad, exact[1].grad)))
