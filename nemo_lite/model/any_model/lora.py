"""LoRA and QLoRA on transformers' modules.

A plain linear layer gets its update added to its output. Any other module, such as a stack of experts, does
what it likes with its weight, so it is handed the weight with the update in it, as PEFT does.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from nemo_lite.families.table import ROUTER, TensorRow
from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.low_rank import AddProduct, Narrow
from nemo_lite.model.pieces import Piece
from nemo_lite.model.quantized import QuantizedProduct, dequantized, is_quantized

Decorator = Callable[[Any], Any]  # For a module's `forward`.


class Adapter(nn.Module):
    """The factors of one parameter, whose equal `parts` are the table's tensors: one, or some an expert."""

    def __init__(
        self, parts: list[TensorRow], adapted: set[str], model: TrainedModel, like: Tensor, is_swapped: bool
    ) -> None:
        super().__init__()
        self.scale, self.is_router = model.peft.alpha / model.peft.rank, parts[0].target == ROUTER
        self.is_transposed = parts[0].is_transposed != is_swapped  # That is, as the module reads the weight.
        places = [place for place, row in enumerate(parts) if row.name in adapted]
        self.part_count, self.places = len(parts), torch.tensor(places, device=like.device)
        self.pieces: dict[Any, list[Piece]] = {}
        self.a, self.b = (
            self._factor(rows, like)
            for rows in zip(*(model.factors(parts[at]) for at in places), strict=True)
        )

    def _factor(self, rows: tuple[TensorRow, ...], like: Tensor) -> nn.Parameter:
        factor, corner = nn.Parameter(like.new_empty(len(rows), *rows[0].shape)), (0,) * len(rows[0].shape)
        self.pieces[factor] = [
            Piece(row.name, corner, row.shape, at * row.size) for at, row in enumerate(rows)
        ]
        return factor

    def forward(self, weight: Tensor) -> Tensor:
        update = self.a.mT @ self.b.mT if self.is_transposed else self.b @ self.a
        parts, update = weight.reshape(self.part_count, -1), update.flatten(1).to(weight.dtype)
        return parts.index_add(0, self.places, update, alpha=self.scale).view(weight.shape)

    def add_to_output(self, linear: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        a, b = (factor.squeeze(0).to(inputs.dtype) for factor in (self.a, self.b))
        narrow, inputs = Narrow.apply(inputs, a)
        return AddProduct.apply(linear(inputs), narrow * self.scale, b)


class _Dequantize(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, quantized: Any) -> Tensor:
        weight = dequantized(quantized, self.dtype)
        return weight.mT if quantized.is_transposed != quantized.is_swapped else weight


class _Swap(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.mT


def convert_when_used(owner: Any, attribute: str, dtype: torch.dtype, as_in_a_layer: Decorator) -> None:
    """Have the module see the weight that it expects, where we hold it quantized or transposed."""
    weight = getattr(owner, attribute)
    if is_quantized(weight):
        if _is_plain_linear(owner):
            owner.forward = partial(_quantized_linear, owner)
        _compute_weight(owner, attribute, _Dequantize(dtype), as_in_a_layer)
    elif weight.is_swapped:
        parametrize.register_parametrization(owner, attribute, _Swap(), unsafe=True)


def add_adapter(
    owner: Any, attribute: str, adapter: Adapter, called: set[nn.Module], as_in_a_layer: Decorator
) -> None:
    if owner in called and adapter.part_count == 1:
        owner.adapter = adapter
        owner.forward = partial(adapter.add_to_output, owner.forward)
        return
    if adapter.is_router:  # Its weight is small enough to keep, and its choices are made once.
        parametrize.register_parametrization(owner, attribute, adapter, unsafe=True)
        return
    if _is_plain_linear(owner):
        vars(owner).pop("forward", None)  # `_quantized_linear` would pass the adapter by.
    _compute_weight(owner, attribute, adapter, as_in_a_layer)


def _quantized_linear(linear: Any, inputs: Tensor) -> Tensor:
    outputs = QuantizedProduct.apply(inputs, linear.parametrizations.weight.original)
    return outputs if linear.bias is None else outputs + linear.bias


def _compute_weight(owner: Any, attribute: str, step: nn.Module, as_in_a_layer: Decorator) -> None:
    if "forward" not in vars(owner):
        # A loop over experts reads the weight many times, so it is cached for one call. The backward pass
        # computes it again, or every layer's would be kept. It then calls this module without its layer.
        forward = as_in_a_layer(parametrize.cached()(owner.forward))
        owner.forward = partial(checkpoint, forward, use_reentrant=False)
    parametrize.register_parametrization(owner, attribute, step, unsafe=True)


def _is_plain_linear(module: nn.Module) -> bool:
    return parametrize.type_before_parametrizations(module) in (nn.Linear, Conv1D)


@contextmanager
def watch_linears(model: Any) -> Iterator[set[nn.Module]]:
    """Collects the plain linear layers that are called. Of some others, a parent reads the weight itself."""
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for module in filter(_is_plain_linear, model.modules()):
            hooks.enter_context(module.register_forward_hook(lambda linear, *_: called.add(linear)))
        yield called
