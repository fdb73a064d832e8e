"""`WholeLinear` in FP8 with current scaling, from Transformer Engine's casts and products.

Transformer Engine's own layer runs the same kernels, but takes the host longer.
"""

from functools import cache, partial
from typing import Any

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch import Tensor, nn
from transformer_engine.pytorch.cpp_extensions import general_gemm

from nemo_lite.model.linear import WholeLinear, already_added

_VALUES, _GRADIENTS = tex.DType.kFloat8E4M3, tex.DType.kFloat8E5M2
# As in Transformer Engine's recipe, the backward products keep their running sums in fp32.
_backward_product = partial(general_gemm, grad=True, use_split_accumulator=True)


class Fp8Linear(WholeLinear):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__(weight, bias)
        self.is_first_microbatch = True  # Megatron's schedule sets this, as the weight may have changed.
        self.save_original_input = False  # As in Transformer Engine: keep the input, and cast it again.
        self.fp8_weight: Any = None

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        if self.is_first_microbatch:
            self.is_first_microbatch, self.fp8_weight = False, None  # The old copy makes room for the new.
            self.fp8_weight = _cast(self.weight, _VALUES, transposed_too=True)
        trains_weight = self.weight.requires_grad and torch.is_grad_enabled()
        return _Linear.apply(inputs, self.weight, self.bias, self, trains_weight), None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Any, bias: Tensor | None, layer: Fp8Linear, trains_weight: bool
    ) -> Tensor:
        keeps_cast = trains_weight and not layer.save_original_input
        cast = _cast(inputs, _VALUES, transposed_too=keeps_cast)
        outputs = general_gemm(layer.fp8_weight, cast, weight.dtype, bias=bias)[0]
        if keeps_cast:
            cast.update_usage(rowwise_usage=False, columnwise_usage=True)
        ctx.layer, ctx.cast = layer, cast if keeps_cast else None
        ctx.save_for_backward(inputs if trains_weight and not keeps_cast else None)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (original,), weight = ctx.saved_tensors, ctx.layer.weight
        inputs = ctx.cast if original is None else _cast(original, _VALUES, transposed_too=True)
        del ctx.cast  # Autograd would hold it until the whole graph goes.
        cast = _cast(grad, _GRADIENTS, transposed_too=inputs is not None)
        for_inputs = _backward_product(ctx.layer.fp8_weight, cast, weight.dtype, layout="NN")[0]
        if inputs is not None:
            total = weight.main_grad
            _backward_product(inputs, cast, total.dtype, layout="NT", out=total, accumulate=True)
        for_bias = grad.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return for_inputs, already_added(weight), for_bias, None, None


def _cast(values: Tensor, kind: Any, transposed_too: bool) -> Any:
    """An FP8 product reads along the dimension that it sums, so one that sums over rows needs a transpose."""
    if isinstance(values, te.QuantizedTensor):  # The GLU casts its results itself.
        return values
    return _quantizer(kind, transposed_too)(values.contiguous())


@cache
def _quantizer(kind: Any, transposed_too: bool) -> Any:
    quantizer = te.Float8CurrentScalingQuantizer(kind, "cuda", columnwise=transposed_too)
    quantizer.internal = True  # It then gives plain objects, which are quicker to make than tensors.
    return quantizer
