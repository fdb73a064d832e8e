"""Frozen weights in NF4. Each is dequantized for one product at a time, and never kept so."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_lite.hf import nf4
from nemo_lite.model.across_tp import after_split_inputs, before_split_outputs


def quantized_parameter(*shape: int, is_transposed: bool = False) -> Any:
    """It holds the bytes. The scales and the weight's own shape travel as its attributes.

    `shape` ends in the inputs. With `is_transposed`, the stored tensor ends in the outputs.
    """
    device, size = torch.cuda.current_device(), math.prod(shape)
    parameter: Any = nn.Parameter(
        torch.empty(size // 2, dtype=torch.uint8, device=device), requires_grad=False
    )
    parameter.scales, parameter.dequantized_shape = torch.empty(size // nf4.BLOCK, device=device), shape
    parameter.is_transposed = is_transposed
    return parameter


def is_quantized(parameter: Any) -> bool:
    return hasattr(parameter, "dequantized_shape")


def write_quantized(parameter: Any, start: int, values: Tensor) -> None:
    """`start` counts values, not bytes. Experts are quantized one by one, to save scratch memory."""
    for matrix in values if values.dim() == 3 else [values]:
        matrix = matrix.to(parameter.device)
        quantized, scales = nf4.quantize(matrix.mT if parameter.is_transposed else matrix)
        parameter.data[start // 2 :][: len(quantized)] = quantized
        parameter.scales[start // nf4.BLOCK :][: len(scales)] = scales
        start += matrix.numel()


def dequantized(parameter: Any, dtype: torch.dtype) -> Tensor:
    """A parameter that is not quantized is returned as it is."""
    if not is_quantized(parameter):
        return parameter
    if (gtp := getattr(parameter, "gtp_group", None)) is None:
        return nf4.dequantize(parameter.data, parameter.scales, parameter.dequantized_shape, dtype)

    def gathered(share: Tensor, length: int) -> Tensor:
        whole = share.new_empty(len(share) * gtp.size())
        dist.all_gather_into_tensor(whole, share, group=gtp)
        return whole[:length]

    size = math.prod(shape := parameter.gathered_shape)
    return nf4.dequantize(
        gathered(parameter.data, size // 2), gathered(parameter.scales, size // nf4.BLOCK), shape, dtype
    )


class QuantizedProduct(torch.autograd.Function):
    """inputs · weightᵀ, for a quantized weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Any) -> Tensor:
        ctx.weight = weight
        return nn.functional.linear(inputs, dequantized(weight, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ dequantized(ctx.weight, grad.dtype), None


class QuantizedLinear(nn.Module):
    """It takes the place of a back end's column-parallel or row-parallel layer."""

    def __init__(
        self, inputs: int, outputs: int, splits_outputs: bool, bias: Any, groups: Any, sequence_parallel: bool
    ) -> None:
        super().__init__()
        tp, gtp = groups.tp, groups.gtp_remat
        rows, columns = (outputs // tp.size(), inputs) if splits_outputs else (outputs, inputs // tp.size())
        self.weight, self.bias = quantized_parameter(math.ceil(rows / gtp.size()), columns), bias
        if gtp.size() > 1:  # GTP splits the rows, and pads the last rank's share.
            self.weight.gtp_group, self.weight.gathered_shape = gtp, (rows, columns)
        self.splits_outputs, self.across = splits_outputs, (tp, sequence_parallel)

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        if self.splits_outputs:
            outputs = QuantizedProduct.apply(before_split_outputs(inputs, *self.across), self.weight)
        else:
            outputs = after_split_inputs(QuantizedProduct.apply(inputs, self.weight), *self.across)
        return outputs if self.bias is None else outputs + self.bias, None
