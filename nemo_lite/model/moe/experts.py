"""This rank's experts. Their rows arrive sorted by expert, and `ends` says where each expert's rows end."""

from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from nemo_lite.families.layers import Experts
from nemo_lite.model.factory import AddProduct, LayerFactory, already_added
from nemo_lite.model.quantized import dequantized, quantized_parameter


class LocalExperts(nn.Module):
    def __init__(self, experts: Experts, factory: LayerFactory) -> None:
        super().__init__()
        width, hidden = experts.width // factory.ranks.layout.expert_tp, factory.config.hidden_size
        self.gate_up = GroupedLinear(experts, 2 * width, hidden, True, factory)
        self.down = GroupedLinear(experts, hidden, width, False, factory)
        self.description, self.weighted_glu = experts, factory.backend.weighted_glu
        self.expert_tp = factory.groups.expt_tp

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        both = self.gate_up(rows, ends)
        if self.description.has_biases:
            # As a product with these ones and zeros, a bias gets a gradient that is summed in fp32.
            is_before_end = torch.arange(len(rows), device=rows.device)[:, None] < ends
            owners = is_before_end.to(rows.dtype).diff(prepend=rows.new_zeros(len(rows), 1))
            both = AddProduct.apply(both, owners, self.gate_up.bias.T)
        # The weights apply before the last product, where rows are narrow, so its result need not be kept.
        results = self.down(self.weighted_glu(both, self.description.activation, weights), ends)
        if not self.description.has_biases:
            return results
        # Each slice of an expert adds its share of this bias, so the gradient is summed over the slices.
        bias = copy_to_tensor_model_parallel_region(self.down.bias, group=self.expert_tp)
        shares = (weights / self.expert_tp.size()).to(rows.dtype)
        return AddProduct.apply(results, owners * shares[:, None], bias.T)


class GroupedLinear(nn.Module):
    def __init__(
        self, experts: Experts, outputs: int, inputs: int, splits_outputs: bool, factory: LayerFactory
    ) -> None:
        super().__init__()
        count = experts.count // factory.ranks.layout.ep
        self.backend, self.splits_outputs = factory.backend, splits_outputs
        self.shape = count, outputs, inputs
        # A weight lies as it is stored, unless it is quantized: NF4's blocks must run along the inputs.
        self.is_transposed = experts.is_transposed and not factory.quantizes
        # The mark has Megatron sum the gradient over the ranks that hold the same experts, and no others.
        if factory.quantizes:
            self.weight = quantized_parameter(*self.shape, is_transposed=experts.is_transposed)
        else:
            shape = (count, inputs, outputs) if self.is_transposed else self.shape
            self.weight = factory.parameter(*shape, allreduce=False)
        if experts.has_biases:
            self.bias = factory.parameter(count, outputs, allreduce=False)
        self.adapter: nn.Module | None = None

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        outputs = _GroupedProduct.apply(rows, self.weight, ends, self)
        return outputs if self.adapter is None else self.adapter(rows, outputs, ends)

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """[experts, outputs, inputs]"""
        return self.weight.mT if self.is_transposed else dequantized(self.weight, dtype)


class _GroupedProduct(torch.autograd.Function):
    """With no rows at all it still stays in the graph, as the other ranks wait for its backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, linear: GroupedLinear) -> Tensor:
        ctx.linear = linear
        ctx.save_for_backward(rows if weight.requires_grad else None, ends)
        return linear.backend.grouped_product(rows, linear.matrices(rows.dtype).mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends), linear, grad = ctx.saved_tensors, ctx.linear, grad.contiguous()
        if rows is not None:
            sides = (rows, grad) if linear.is_transposed else (grad, rows)
            linear.backend.add_grouped_gradient(linear.weight.main_grad, *sides, ends)
        for_rows = linear.backend.grouped_product(grad, linear.matrices(grad.dtype), ends)
        return for_rows, already_added(linear.weight), None, None
