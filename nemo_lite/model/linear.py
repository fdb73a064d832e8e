"""A linear layer that no rank shares. Megatron's and Transformer Engine's take the host far longer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_lite.backends.torch_layers import add_weight_gradient


class WholeLinear(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        return _Linear.apply(inputs, self.weight, self.bias), None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return F.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), weight, rows = ctx.saved_tensors, ctx.weight, grad.flatten(0, -2)
        if inputs is not None:
            add_weight_gradient(weight.main_grad, rows, inputs.flatten(0, -2))
        return grad @ weight, already_added(weight), rows.sum(0) if ctx.needs_input_grad[2] else None


def already_added(weight: Any) -> Tensor | None:
    """What a backward pass returns for a weight whose `main_grad` it has added to.

    DDP's hook must still fire.
    """
    if not weight.requires_grad:
        return None
    weight.grad_added_to_main_grad = True
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
