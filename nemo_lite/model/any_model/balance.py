"""The routers' share of the load-balancing loss, from the logits that transformers hands out for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nemo_lite.families.layers import Experts
from nemo_lite.model.network import Pass


class RouterLogits:
    """Those of one micro-batch, which may take several calls of the model."""

    def __init__(self, model: Any, experts: Experts | None) -> None:
        self._decoder, self._experts = model.get_decoder(), experts
        self._logits: list[Tensor] = []  # For each call, [layers, tokens, experts].
        self.uses: list[Tensor] = []  # For each call, how many sequences each token belongs to.
        self.inputs: dict[str, bool] = {}

    @contextmanager
    def collected(self, is_needed: bool) -> Iterator[None]:
        if not is_needed:
            yield
            return

        def collect(_module: Any, _inputs: Any, output: Any) -> None:
            self._logits.append(torch.stack([each.flatten(0, -2) for each in output.router_logits]))

        self.inputs = {"output_router_logits": True}
        with self._decoder.register_forward_hook(collect):
            yield

    def tally(self, numbers: Tensor, this_pass: Pass) -> Tensor:
        """Add to the step's tallies. The result is `numbers`, whose backward pass now reaches the routers."""
        if not self._logits or self._experts is None or this_pass.routed is None:
            return numbers
        probabilities, uses = torch.cat(self._logits, 1).float().softmax(-1), torch.cat(self.uses)[:, None]
        chosen = torch.zeros_like(probabilities).scatter_(2, probabilities.topk(self._experts.chosen).indices, 1)
        tallies = torch.stack([(chosen * uses).sum(1), (probabilities * uses).sum(1)], 1)
        this_pass.routed[: len(tallies)] += tallies.detach()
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
