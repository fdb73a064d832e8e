"""The chunked output layer, over several chunks, against float64."""

from types import SimpleNamespace

import pytest
import torch

from nemo_lite.backends.runtime import import_megatron
from nemo_lite.batching.targets import Targets

import_megatron()
from nemo_lite.backends.torch_layers import torch_backend  # noqa: E402
from nemo_lite.model.log_probs import OutputLayer  # noqa: E402


@pytest.mark.parametrize(
    "known_gradient", [None, lambda log_probs, targets: targets.weights * log_probs.exp()]
)
@pytest.mark.parametrize(("count", "cap", "temperature"), [(0, None, 1), (300, None, 1), (300, 3.0, 0.7)])
def test_values_and_gradients(count, cap, temperature, known_gradient):
    torch.manual_seed(0)
    backend = torch_backend(torch.device("cpu"), torch.float32)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((count, 8), (112, 8), [112]))
    weight.main_grad, bias.main_grad = torch.zeros(112, 8), torch.zeros(112)
    one_rank = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    vocabulary = OutputLayer(backend, 101, one_rank, 128 * 112, cap, bias if cap else None, temperature)
    targets = torch.randint(101, (count,))
    described = Targets(*[targets] * 4, torch.randn(count), targets, targets)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        log_probs, is_hit = vocabulary.log_probs(hidden, weight, described, known_gradient)
    upstream = known_gradient(log_probs.detach(), described) if known_gradient else torch.randn(count)
    log_probs.backward(upstream)
    assert all(tensor.numel() <= hidden.numel() for tensor in saved)

    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight, bias)]
    logits = exact[0] @ exact[1][:101].T + exact[2][:101] * bool(cap)
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected = (logits / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    assert torch.equal(is_hit, logits.argmax(1) == targets) and is_hit.any() == bool(count)
    expected.backward(upstream.double())
    ours = log_probs, hidden.grad, weight.main_grad, bias.main_grad
    torch.testing.assert_close(ours, tuple(t.float() for t in (expected, *(x.grad for x in exact))))
