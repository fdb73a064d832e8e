"""This rank's experts. Their rows arrive sorted by expert, and `ends` says where each expert's rows end."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_lite.backends.base import Backend
from nemo_lite.families.layers import Experts
from nemo_lite.model.parts import Parts, already_added
from nemo_lite.model.quantized import packed_parameter, unpacked


class LocalExperts(nn.Module):
    def __init__(self, experts: Experts, parts: Parts) -> None:
        super().__init__()
        layout, hidden = parts.ranks.layout, parts.config.hidden_size
        count, width = experts.count // layout.ep, experts.width // layout.expert_tp
        self.gate_up = GroupedLinear(count, 2 * width, hidden, parts)
        self.down = GroupedLinear(count, hidden, width, parts)
        self.weighted_swiglu = parts.backend.weighted_swiglu

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        # The weights apply before the last product, where rows are narrow, so its result need not be kept.
        return self.down(self.weighted_swiglu(self.gate_up(rows, ends), weights), ends)


class GroupedLinear(nn.Module):
    def __init__(self, count: int, outputs: int, inputs: int, parts: Parts) -> None:
        super().__init__()
        self.backend, self.shape = parts.backend, (count, outputs, inputs)
        # This mark has Megatron sum the gradient over the ranks that hold the same experts, and no others.
        self.weight = (
            packed_parameter(*self.shape)
            if parts.quantizes
            else parts.parameter(*self.shape, allreduce=False)
        )
        self.adapter: nn.Module | None = None

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        outputs = _GroupedProduct.apply(rows, self.weight, ends, self.backend)
        return outputs if self.adapter is None else self.adapter(rows, outputs, ends)


class _GroupedProduct(torch.autograd.Function):
    """With no rows at all it still stays in the graph, as the other ranks wait for its backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, backend: Backend) -> Tensor:
        ctx.weight, ctx.backend = weight, backend
        ctx.save_for_backward(rows if weight.requires_grad else None, ends)
        return backend.grouped_product(rows, unpacked(weight, rows.dtype).mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends), weight, grad = ctx.saved_tensors, ctx.weight, grad.contiguous()
        if rows is not None:
            ctx.backend.add_grouped_gradient(weight.main_grad, grad, rows, ends)
        matrices = unpacked(weight, grad.dtype)
        return ctx.backend.grouped_product(grad, matrices, ends), already_added(weight), None, None
