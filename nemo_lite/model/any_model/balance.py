"""The routers' tallies and their share of the balance loss, from the logits that transformers hands out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nemo_lite.families.layers import Experts
from nemo_lite.model.passes import Pass

ASKING = {"output_router_logits": True}


@contextmanager
def router_logits(model: Any) -> Iterator[list[Tensor]]:
    """Collects [layers, tokens, experts] for each call of the model that has `ASKING` among its inputs."""
    found: list[Tensor] = []

    def collect(_module: Any, _inputs: Any, output: Any) -> None:
        if layers := getattr(output, "router_logits", None):
            found.append(torch.stack([each.flatten(0, -2) for each in layers]))

    with model.get_decoder().register_forward_hook(collect):
        yield found


def tally(numbers: Tensor, logits: Tensor, uses: Tensor, experts: Experts, this_pass: Pass) -> Tensor:
    """Add to the step's tallies. The result is `numbers`, whose backward pass now reaches the routers."""
    assert this_pass.routed is not None
    probabilities = logits.float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(2, probabilities.topk(experts.chosen).indices, 1)
    tallies = torch.stack([(each * uses[:, None]).sum(1) for each in (chosen, probabilities)], 1)
    # A layer may have two routers, as in JetMoE, and the loss pools them all anyway.
    layers = torch.arange(len(tallies), device=tallies.device) % len(this_pass.routed)
    this_pass.routed.index_add_(0, layers, tallies.detach().double())
    if this_pass.balance_gradient is None:
        return numbers
    return _WithLoss.apply(numbers, (tallies[:, 1] * this_pass.balance_gradient).sum())


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, numbers: Tensor, loss: Tensor) -> Tensor:
        return numbers.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())
