"""LoRA (Hu et al. 2021, arXiv 2106.09685), with PEFT's factors: an A and a B for each projection."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_lite.families.table import OUTPUTS, TensorRow
from nemo_lite.families.trained import TrainedModel
from nemo_lite.parallel.groups import ProcessGroups


class Adapter(nn.Module):
    """The update of one linear layer, which may hold several projections and adapt only some of them."""

    def __init__(
        self,
        projections: list[TensorRow],
        adapted: set[str],
        like: Tensor,
        model: TrainedModel,
        groups: ProcessGroups,
    ) -> None:
        super().__init__()
        rank, self.tp = model.peft.rank, groups.collection.tp
        self.scale, self.sequence_parallel = model.peft.alpha / rank, groups.layout.sequence_parallel
        self.splits_outputs = projections[0].split == OUTPUTS
        # For each of the linear layer's outputs, the number of its projection among the adapted ones, or -1.
        owners: list[int] = []
        count = 0
        for row in projections:
            ((_, (outputs, inputs)),) = row.boxes(groups.layout, self.tp.rank())
            owners += [count if row.name in adapted else -1] * outputs
            count += row.name in adapted
        owner = torch.tensor(owners, device=like.device)
        self.places = (owner >= 0).nonzero()[:, 0], owner[owner >= 0]
        self.spread_shape = len(owners), count, rank
        self.a = self._factor(like.new_empty(count * rank, inputs), is_split=not self.splits_outputs)
        self.b = self._factor(like.new_empty(len(self.places[0]), rank), is_split=self.splits_outputs)

    def _factor(self, values: Tensor, is_split: bool) -> nn.Parameter:
        factor: Any = nn.Parameter(values)
        # Under SP a factor that is not split sees only this rank's tokens.
        factor.sum_gradients_across_tp_domain = self.sequence_parallel and not is_split
        return factor

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        narrow = self._across_tp(inputs.squeeze(1) @ self.a.T)
        b: Tensor = self.b
        if self.spread_shape != (len(b), 1, b.shape[1]):  # Each projection reads only its own A's outputs.
            b = b.new_zeros(self.spread_shape).index_put(self.places, b).flatten(1)
        return _AddProduct.apply(outputs, narrow * self.scale, b)

    def _across_tp(self, narrow: Tensor) -> Tensor:
        """What the linear itself does to its inputs or outputs, done on rank-sized values."""
        if self.splits_outputs and self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(narrow, group=self.tp)
        if self.splits_outputs:
            return tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group=self.tp)
        if self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group=self.tp)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group=self.tp)


class _AddProduct(torch.autograd.Function):
    """outputs + narrow · bᵀ, written over `outputs`: no backward pass reads a linear layer's own result."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(narrow, b)
        return outputs.data.squeeze(1).addmm_(narrow, b.T).unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        narrow, b = ctx.saved_tensors
        return grad, grad.squeeze(1) @ b, grad.squeeze(1).T @ narrow


def add_adapters(gpt: Any, model: TrainedModel, groups: ProcessGroups) -> None:
    adapted = {row.name for row in model.adapted}
    for path, rows in model.on_stage(groups.layout, groups.collection.pp.rank()).items():
        if any(row.name in adapted for row in rows):
            linear = gpt.get_submodule(path.removesuffix(".weight"))
            linear.adapter = Adapter(rows, adapted, linear.weight, model, groups)
            linear.register_forward_hook(_add_update)


def _add_update(linear: Any, inputs: tuple[Tensor], result: tuple[Tensor, None]) -> tuple[Tensor, None]:
    return linear.adapter(inputs[0], result[0]), None
