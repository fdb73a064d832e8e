"""The two products of a low-rank update. Each adds to the linear layer's own result in place."""

from typing import Any

import torch
from torch import Tensor


def _rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])


class Narrow(torch.autograd.Function):
    """It gives inputs · aᵀ, and hands the inputs on to the linear layer.

    So the backward pass gets that layer's gradient of the inputs, and the product adds to it in place. Left
    to autograd, writing a second gradient and adding the two would move twice as many bytes.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(inputs, a)
        return _rows(inputs) @ a.T, inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, from_linear: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, a = ctx.saved_tensors
        for_a = grad.T @ _rows(inputs) if ctx.needs_input_grad[1] else None
        return _rows(from_linear).addmm_(grad, a).view(inputs.shape), for_a


class AddProduct(torch.autograd.Function):
    """outputs + narrow · bᵀ, written over `outputs`: no backward pass reads a linear layer's own result."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(narrow, b)
        result = outputs.data.contiguous()  # It is no view, so the caller may change it in place too.
        _rows(result).addmm_(narrow, b.T)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (narrow, b), rows = ctx.saved_tensors, _rows(grad)
        _, for_narrow, for_b = ctx.needs_input_grad
        return grad, rows @ b if for_narrow else None, rows.T @ narrow if for_b else None
