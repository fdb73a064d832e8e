"""LoRA for experts and routers."""

from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from nemo_lite.backends.base import Backend
from nemo_lite.families.table import Shape, TensorRow
from nemo_lite.model.factory import LayerFactory
from nemo_lite.support.numbers import round_up


class RouterAdapter(nn.Module):
    def __init__(self, weight: TensorRow, rank: int, scale: float, factory: LayerFactory) -> None:
        super().__init__()
        self.scale = scale
        self.a = factory.parameter(rank, weight.shape[1], sequence_parallel=True)
        self.b = factory.parameter(weight.shape[0], rank, sequence_parallel=True)

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden @ self.a.T).float() @ self.b.float().T * self.scale


class ExpertAdapter(nn.Module):
    """Each expert has factors of its own. `is_adapted` has an entry for each projection of one expert."""

    def __init__(
        self,
        shape: Shape,
        is_adapted: list[bool],
        splits_outputs: bool,
        rank: int,
        scale: float,
        factory: LayerFactory,
    ) -> None:
        super().__init__()
        count, outputs, inputs = shape
        self.is_adapted, self.scale, self.splits_outputs = is_adapted, scale, splits_outputs
        self.backend, self.expert_tp = factory.backend, factory.groups.expt_tp
        self.a = factory.parameter(count, sum(is_adapted) * rank, inputs, allreduce=False)
        self.b = factory.parameter(count, sum(is_adapted) * outputs // len(is_adapted), rank, allreduce=False)

    def forward(self, rows: Tensor, outputs: Tensor, ends: Tensor) -> Tensor:
        a, b = self.a, self.b
        # Every slice of an expert uses the factor that is not split, so its gradient is summed over them.
        if self.splits_outputs:
            a = copy_to_tensor_model_parallel_region(a, group=self.expert_tp)
        else:
            b = copy_to_tensor_model_parallel_region(b, group=self.expert_tp)
        # Each projection reads only its own A's outputs. The rank is padded for the grouped product.
        rank, width, blocks = b.shape[2], round_up(a.shape[1], 8), []
        factors = b.chunk(sum(self.is_adapted), 1)
        numbered = enumerate(factors)
        for is_adapted in self.is_adapted:
            number, block = next(numbered) if is_adapted else (0, torch.zeros_like(factors[0]))
            blocks.append(nn.functional.pad(block, (number * rank, width - (number + 1) * rank)))
        a = nn.functional.pad(a * self.scale, (0, 0, 0, width - a.shape[1]))
        narrow = _Product.apply(rows, a, ends, self.backend)
        return outputs + _Product.apply(narrow, torch.cat(blocks, 1), ends, self.backend)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, factor: Tensor, ends: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(rows, factor, ends)
        return backend.grouped_product(rows, factor.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, factor, ends), grad = ctx.saved_tensors, grad.contiguous()
        total = torch.zeros_like(factor, dtype=torch.float32)
        ctx.backend.add_grouped_gradient(total, grad, rows, ends)
        return ctx.backend.grouped_product(grad, factor, ends), total.to(factor.dtype), None, None
