"""Boxes of named tensors to and from Megatron's `torch_dist` format.

Each rank writes and reads only the boxes that it holds, and one at a time passes through host memory.
Megatron's resharding optimizer format gathers a model shard's whole state on every DP rank instead, and
torch's writer keeps its host copy of each tensor until the file is closed.
"""

import io
import math
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.utils import _create_file_view

from nemo_lite.checkpoint.index import Chunk, read_index
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support.errors import NemoLiteError

WEIGHT = "weight/"  # a key is one of these, or a moment's name and a slash, before the tensor's name


@dataclass(frozen=True)
class Box:
    key: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    values: Tensor

    def within(self, whole: Tensor) -> Tensor:
        return whole[
            tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))
        ]


def save_boxes(boxes: list[Box], folder: Path, group: dist.ProcessGroup) -> list[Chunk]:
    """Each rank writes a file. The first gets all ranks' chunks, and all raise what any rank met."""
    chunks, failure = [], None
    try:
        with (folder / f"__{group.rank()}_0.distcp").open("wb") as file:
            chunks = [_append(box, file) for box in boxes]
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        failure = error
    for met in filter(None, gather_objects(failure, group)):
        raise met
    everyones: list[Any] = [[]] * group.size()
    dist.gather_object(chunks, everyones if group.rank() == 0 else None, group=group, group_dst=0)
    return [chunk for each in everyones for chunk in each]


def _append(box: Box, file: BinaryIO) -> Chunk:
    position = file.tell()
    try:
        torch.save(box.values.to("cpu", copy=True), file)  # of a view, torch would save all that it views
    except RuntimeError as error:  # torch's own complaint, made while closing, hides a failed write
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    sizes, name = tuple(box.values.shape), Path(file.name).name
    return Chunk(box.key, tuple(box.shape), box.offsets, sizes, name, position, file.tell() - position)


def load_boxes(boxes: list[Box], folder: Path) -> None:
    wanted = defaultdict(list)
    for box in boxes:
        wanted[box.key].append(box)
    with reading(folder):
        index = read_index(folder)
        for key, parts in wanted.items():
            if key not in index or index[key][0].shape != tuple(parts[0].shape):
                raise ValueError(
                    f"it has no {key} of shape {tuple(parts[0].shape)}, so it is of another model"
                )
            _fill(parts, index[key], folder)


def stored_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time, in the order of their names."""
    with reading(folder):
        for key, chunks in sorted(read_index(folder).items()):
            if key.startswith(WEIGHT):
                whole = torch.empty(chunks[0].shape)
                _fill([Box(key, whole.shape, (0,) * whole.dim(), whole)], chunks, folder)
                yield key.removeprefix(WEIGHT), whole


@torch.no_grad()
def _fill(boxes: list[Box], chunks: list[Chunk], folder: Path) -> None:
    """Boxes and chunks of one tensor. A chunk is read once, and only if a box overlaps it."""
    missing = sum(box.values.numel() for box in boxes)
    for chunk in chunks:
        stored = None
        for box in boxes:
            starts = list(map(max, box.offsets, chunk.offsets))
            sides = zip(starts, box.offsets, box.values.shape, chunk.offsets, chunk.sizes, strict=True)
            sizes = [min(ours + n, theirs + m) - start for start, ours, n, theirs, m in sides]
            if min(sizes) > 0:
                stored = _read(chunk, folder) if stored is None else stored
                target = _part(box.values, box.offsets, starts, sizes)
                target.copy_(_part(stored, chunk.offsets, starts, sizes))
                missing -= math.prod(sizes)
    if missing:
        raise ValueError(f"its index does not cover {boxes[0].key}")


def _part(values: Tensor, origin: tuple[int, ...], starts: list[int], sizes: list[int]) -> Tensor:
    return values[
        tuple(slice(at - zero, at - zero + n) for zero, at, n in zip(origin, starts, sizes, strict=True))
    ]


def _read(chunk: Chunk, folder: Path) -> Tensor:
    with (folder / chunk.file).open("rb") as file:
        view: Any = _create_file_view(file, chunk.position, chunk.length)
        return load_plain(view, chunk.file)


def load_plain(file: Path | io.IOBase, name: str) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True)  # type: ignore[arg-type]
    except pickle.UnpicklingError:
        raise pickle.UnpicklingError(f"{name} holds more than plain data, and could run code") from None


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle or archive shows up as almost any type
        raise NemoLiteError(f"Could not read the checkpoint {folder}: {error}.") from None
