"""Where each value of this rank's parameters lies in transformers' tensors.

Loading, checkpoints, export and `verify` all read this one map, so none of them knows a layout.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from nemo_lite.families.table import RankPlace, TensorRow
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.quantized import is_quantized, write_quantized
from nemo_lite.parallel.groups import ProcessGroups

# Where Transformer Engine fuses a norm into the linear layer after it, that layer holds the norm's weight.
_FUSED_NORMS = {
    "attention_norm.weight": "attention.qkv.layer_norm_weight",
    "mlp_norm.weight": "mlp.gate_up.layer_norm_weight",
}


@dataclass(frozen=True)
class Piece:
    """A box of the tensor `name`, held as consecutive values of a local one."""

    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int = 0  # Where the box begins in the flattened local tensor.

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(
            slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True)
        )

    def view(self, local: Tensor) -> Tensor:
        return local.detach().view(-1)[self.start : self.start + math.prod(self.sizes)].view(self.sizes)


def cut(pieces: list[Piece], start: int, stop: int) -> list[Piece]:
    """The pieces of the local values from `start` to `stop`, which may begin and end anywhere in a box."""
    result = []
    for piece in pieces:
        at, end = max(start - piece.start, 0), min(stop - piece.start, math.prod(piece.sizes))
        if not piece.sizes:  # A scalar is held whole, or not at all.
            result += [Piece(piece.name, (), (), piece.start - start)] if at < end else []
            continue
        strides = [math.prod(piece.sizes[dim + 1 :]) for dim in range(len(piece.sizes))]
        while at < end:
            # Take whole slices of the outermost dimension that has one starting here and ending in time.
            dim = next(dim for dim, stride in enumerate(strides) if at % stride == 0 and at + stride <= end)
            corner = [at // stride % size for stride, size in zip(strides, piece.sizes, strict=True)]
            count = min((end - at) // strides[dim], piece.sizes[dim] - corner[dim])
            offsets = tuple(map(sum, zip(piece.offsets, corner, strict=True)))
            sizes = (*[1] * dim, count, *piece.sizes[dim + 1 :])
            result.append(Piece(piece.name, offsets, sizes, piece.start + at - start))
            at += math.prod(sizes)
    return result


def trained_parts(pieces: Iterable[Piece], model: TrainedModel) -> Iterator[Piece]:
    """What these pieces hold of `model.trained`, under its keys."""
    for piece in pieces:
        if piece.name in model.trained:
            yield piece
        for key, rows in model.new_rows.get(piece.name, {}).items():
            (row, *corner), (count, *sizes) = piece.offsets, piece.sizes
            if (first := max(rows.start, row)) < (stop := min(rows.stop, row + count)):
                start = piece.start + (first - row) * math.prod(sizes)
                yield Piece(key, (first - rows.start, *corner), (stop - first, *sizes), start)


class Placement:
    """The pieces of each of this rank's parameters. Padding, of the vocabulary or of GTP, is in no piece."""

    def __init__(self, gpt: Any, model: TrainedModel, groups: ProcessGroups) -> None:
        collection, parameters = groups.collection, dict(gpt.named_parameters())
        self.pieces: dict[Any, list[Piece]] = {}
        # Parameters whose values another TP, GTP or pipeline rank also holds, and reports in our place.
        self.copies: set[Any] = set()
        count = model.architecture.experts.count // groups.layout.ep if model.architecture.experts else 0
        experts = range(collection.ep.rank() * count, (collection.ep.rank() + 1) * count)
        place = RankPlace(collection.tp.rank(), collection.expt_tp.rank(), experts)
        for path, rows in model.on_stage(groups.layout, collection.pp.rank()).items():
            if path not in parameters:
                path = path.removesuffix(rows[0].parameter) + _FUSED_NORMS[rows[0].parameter]
            parameter = parameters.pop(path)
            parameter.requires_grad_(any(model.has_updates(row.name) for row in rows))
            pieces, start = [], 0
            for row in rows:
                for offsets, sizes in row.boxes(groups.layout, place):
                    pieces.append(Piece(row.name, offsets, sizes, start))
                    start += math.prod(sizes)
            is_sharded = getattr(parameter, "is_gtp_weight_remat", False) or hasattr(parameter, "gtp_group")
            if is_sharded:
                share = (
                    math.prod(parameter.dequantized_shape) if is_quantized(parameter) else parameter.numel()
                )
                first = collection.gtp_remat.rank() * share
                pieces = cut(pieces, first, first + share)
            self.pieces[parameter] = [piece for piece in pieces if all(piece.sizes)]
            if _is_copy(rows[0], is_sharded, collection, model.architecture.embedding):
                self.copies.add(parameter)
        assert not parameters, f"The table has no tensor for {list(parameters)}."


def _is_copy(row: TensorRow, is_sharded: bool, groups: Any, embedding: str) -> bool:
    if row.expert is not None:
        return row.split is None and groups.expt_tp.rank() > 0
    return (
        (row.split is None and groups.tp.rank() > 0)
        or (not is_sharded and groups.gtp_remat.rank() > 0)
        or (row.name == embedding and groups.pp.rank() > 0)
    )


def load_weights(pieces: dict[Any, list[Piece]], weights: InitialWeights) -> None:
    def load(parameter: Tensor) -> None:
        parameter.data.zero_()  # Padding rows stay zero.
        for name, its_pieces in groupby(pieces[parameter], lambda piece: piece.name):
            stored = weights.sliceable(name, parameter.device)
            for piece in its_pieces:
                if is_quantized(parameter):
                    write_quantized(parameter, piece.start, stored[piece.box])
                else:
                    piece.view(parameter.data).copy_(stored[piece.box])

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as readers:
        list(readers.map(load, pieces))


def checksums(parameters: Iterable[Tensor]) -> list[int]:
    """Sums of the bits. They must not wrap around, or doubling 512 values would leave a sum as it was."""

    def checksum(parameter: Tensor) -> Tensor:
        # torch widens the values to 64 bits before it adds them, so it is given a few at a time.
        chunks = parameter.data.view(-1).view(torch.int16).split(2**21)
        return torch.stack([chunk.sum() for chunk in chunks]).sum()

    sums = list(map(checksum, parameters))
    return torch.stack(sums).tolist() if sums else []
