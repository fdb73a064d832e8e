"""Give the skeleton its memory, and say where each of the table's tensors lies in it."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from nemo_lite.families.table import Table
from nemo_lite.hf.any_model.stored_names import Stored, place
from nemo_lite.model.pieces import Piece
from nemo_lite.model.quantized import quantized_parameter
from nemo_lite.support.errors import NemoLiteError


def allocate(model: Any, table: Table, device: torch.device, quantizes: bool) -> dict[Any, list[Piece]]:
    """What the table lacks, such as a vision encoder's weights, becomes zeros that take no memory."""
    placed = place(model, {name: row.shape for name, row in table.items()})
    if lost := table.keys() - {part.name for parts in placed.values() for part in parts}:
        raise NemoLiteError(f"model.backend=transformers has no place for {min(lost)}.")
    made: dict[Tensor, Tensor] = {}  # Tied modules get one parameter.

    def make(path: str, old: Tensor) -> Tensor:
        first = placed[old][0]
        row, as_stored = table[first.name], old.mT if first.is_swapped else old
        if quantizes and row.is_projection:
            shape = (as_stored.mT if row.is_transposed else as_stored).shape
            new = quantized_parameter(*shape, is_transposed=row.is_transposed)
        else:
            is_exact = any(re.search(each, path) for each in model._keep_in_fp32_modules_strict or ())
            dtype = torch.float32 if is_exact and old.is_floating_point() else old.dtype
            new = nn.Parameter(torch.empty(as_stored.shape, dtype=dtype, device=device), requires_grad=False)
        new.is_swapped = first.is_swapped  # It lies as in the files, and its module reads its transpose.
        return new

    for path, module in model.named_modules():
        for name, old in [*module._parameters.items(), *module._buffers.items()]:
            if old in placed:
                if old not in made:
                    made[old] = make(f"{path}.{name}", old)
                module._buffers.pop(name, None)
                module._parameters[name] = made[old]
            elif isinstance(old, nn.Parameter):
                module._parameters.pop(name, None)
                module._buffers[name] = torch.zeros((), dtype=old.dtype, device=device).expand(old.shape)
            elif old is not None:
                module._buffers[name] = old.to(device)
    return {parameter: _pieces(placed[old]) for old, parameter in made.items()}


def _pieces(parts: list[Stored]) -> list[Piece]:
    pieces, start = [], 0
    for part in parts:
        offsets = tuple((part.first_row or 0) if dim == 0 else 0 for dim in range(len(part.shape)))
        pieces.append(Piece(part.name, offsets, part.shape, start))
        start += math.prod(part.shape)
    return pieces
