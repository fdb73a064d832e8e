"""LoRA on transformers' modules."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nemo_lite.families.table import TensorRow
from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.pieces import Piece


class Adapter(nn.Module):
    """The factors of one parameter, whose equal `parts` are the table's tensors: one, or one an expert."""

    def __init__(self, parts: list[TensorRow], adapted: set[str], model: TrainedModel, like: Tensor) -> None:
        super().__init__()
        self.scale, self.is_transposed = model.peft.alpha / model.peft.rank, parts[0].is_transposed
        self.part_count = len(parts)
        self.places = torch.tensor([i for i, row in enumerate(parts) if row.name in adapted], device=like.device)
        a_rows, b_rows = zip(*(model.factors(row) for row in parts if row.name in adapted), strict=True)
        self.a, self.b = (nn.Parameter(like.new_empty(len(rows), *rows[0].shape)) for rows in (a_rows, b_rows))
        self.pieces = {
            factor: [Piece(row.name, (0,) * len(row.shape), row.shape, i * row.size) for i, row in enumerate(rows)]
            for factor, rows in ((self.a, a_rows), (self.b, b_rows))
        }

    def forward(self, weight: Tensor) -> Tensor:
        """The weight with its update, for a model that does more with it than one product."""
        update = (self.b @ self.a).mT if self.is_transposed else self.b @ self.a
        parts = weight.view(self.part_count, -1)
        return parts.index_add(0, self.places, update.flatten(1).to(weight.dtype), alpha=self.scale).view_as(weight)

    def add_to_output(self, _linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        narrow = inputs[0].flatten(0, -2).to(self.a.dtype) @ self.a[0].T
        return torch.addmm(output.flatten(0, -2), narrow, self.b[0].T, alpha=self.scale).view_as(output)


def add_adapter(owner: Any, attribute: str, adapter: Adapter, is_plain_linear: bool) -> None:
    if is_plain_linear:
        owner.adapter = adapter
        owner.register_forward_hook(adapter.add_to_output)
        return
    if not parametrize.is_parametrized(owner):
        owner.forward = parametrize.cached()(owner.forward)  # A loop over experts reads the weight many times.
    parametrize.register_parametrization(owner, attribute, adapter, unsafe=True)


@contextmanager
def watch_linears(model: Any) -> Iterator[set[nn.Module]]:
    """Collects the plain linear layers that are called. Of some others, a parent reads the weight itself."""
    from transformers.pytorch_utils import Conv1D

    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for module in model.modules():
            if type(module) in (nn.Linear, Conv1D):
                hooks.enter_context(module.register_forward_hook(lambda linear, *_: called.add(linear)))
        yield called
