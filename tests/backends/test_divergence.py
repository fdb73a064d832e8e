"""Distillation's divergence and its gradient, against autograd in float64: in torch, and the kernels."""

from contextlib import nullcontext

import pytest
import torch

from tests.backends.interpreter import divergence, interpreted, torch_layers

from nemo_lite.backends import torch_divergence  # isort: skip
from nemo_lite.backends.torch_divergence import Logits  # isort: skip


@pytest.mark.parametrize("where", ["torch", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("beta", "caps"), [(0, (None, 9.0)), (0.3, (7.0, None)), (1, (None, None))])
def test_values_and_gradients(where, beta, caps):
    torch.manual_seed(0)
    device, real = "cuda" if where == "cuda" else "cpu", 5003
    ours, theirs = (3 * torch.randn(6, width, device=device) for width in (5120, 5008))
    theirs[:3, :real] += 4 * ours[:3, :real].where(ours[:3, :real] == ours[:3, :real].amax(1, True), 0)
    upstream, exact = torch.randn(6, device=device), ours.double().requires_grad_()
    p, q = (
        (cap * (each[:, :real] / cap).tanh() if cap else each[:, :real]).softmax(1)
        for each, cap in zip((exact, theirs.double()), caps, strict=True)
    )
    m = {0: p, 1: q}.get(beta, beta * q + (1 - beta) * p)
    kls = [(each * (each / m).log()).sum(1) for each in (p, q)]
    (sum(kls) if beta in (0, 1) else (1 - beta) * kls[0] + beta * kls[1]).backward(upstream.double())

    sides = [
        Logits(each, *torch_layers.log_sum_exp(each, real, cap), cap)
        for each, cap in zip((ours, theirs), caps, strict=True)
    ]
    kernels = torch_divergence if where == "torch" else divergence
    with interpreted() if where == "interpreted" else nullcontext():
        sums = kernels.sums(*sides, real, beta)
        gradient = kernels.logit_gradients(*sides, real, beta, sums[0], upstream)
    torch.testing.assert_close(sums[:2], torch.stack(kls).float(), atol=1e-5, rtol=1e-5)
    assert sums[2].tolist() == [1, 1, 1, 0, 0, 0]
    assert (gradient - exact.grad).norm() < 1e-5 * exact.grad.norm()
