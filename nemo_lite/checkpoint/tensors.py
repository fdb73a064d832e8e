"""Save and load boxes, which are rectangular parts of named tensors, in Megatron's `torch_dist` format.

Each rank writes and reads only the boxes that it holds, and one at a time passes through host memory.
Megatron's resharding optimizer format gathers a model shard's whole state on every DP rank instead, and
torch's writer keeps its host copy of each tensor until the file is closed.
"""

import io
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add, sub
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from nemo_lite.checkpoint.index import StoredBox, read_index
from nemo_lite.checkpoint.reading import read_box, reading
from nemo_lite.support.errors import NemoLiteError

WEIGHT = "weight/"  # A key is a tensor's name after this prefix, or after a moment's, such as "exp_avg/".
CURRENT = "current/"  # Where the weights are an average, training goes on from these.


@dataclass(frozen=True)
class Box:
    """The values of a tensor that start at `offsets`."""

    key: str
    shape: tuple[int, ...]  # This is the whole tensor's shape.
    offsets: tuple[int, ...]
    values: Tensor

    def within(self, whole: Tensor) -> Tensor:
        return _part(whole, (0,) * whole.dim(), self.offsets, self.values.shape)

    def overlap(self, offsets: Sequence[int], sizes: Sequence[int]) -> "Box":
        """The part of this box, as a view, that lies within another. It may be empty."""
        starts = tuple(map(max, self.offsets, offsets))
        stops = map(min, map(add, self.offsets, self.values.shape), map(add, offsets, sizes))
        shared = [max(size, 0) for size in map(sub, stops, starts)]
        return Box(self.key, self.shape, starts, _part(self.values, self.offsets, starts, shared))

    def fill_from(self, values: Tensor, offsets: Sequence[int]) -> None:
        """Copy in what this box shares with `values`, which start at `offsets` of the whole tensor."""
        shared = self.overlap(offsets, values.shape)
        shared.values.copy_(_part(values, offsets, shared.offsets, shared.values.shape))


@dataclass(frozen=True)
class SavedFile:
    name: str
    checksum: str
    boxes: list[StoredBox]


class _HashingWriter(io.BufferedWriter):
    """It hashes what it writes, which saves reading the file back."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.hash = xxhash.xxh3_128()

    def write(self, content: Any) -> int:
        self.hash.update(content)
        return super().write(content)


def save_boxes(boxes: list[Box], folder: Path, group: dist.ProcessGroup) -> list[SavedFile | OSError]:
    """Each rank writes one file. The first rank learns what each one stored, or why it failed."""
    name = f"__{group.rank()}_0.distcp"
    outcome: SavedFile | OSError
    try:
        with _HashingWriter(folder / name) as file:
            stored = [_append(box, file) for box in boxes]
            file.flush()
            os.fsync(file.fileno())
        outcome = SavedFile(name, file.hash.hexdigest(), stored)
    except OSError as error:
        outcome = error
    outcomes: list[Any] = [None] * group.size()
    dist.gather_object(outcome, outcomes if group.rank() == 0 else None, group=group, group_dst=0)
    return outcomes


def _append(box: Box, file: BinaryIO) -> StoredBox:
    position = file.tell()
    try:
        # Without the copy, torch would save the whole buffer that the box is a view of.
        torch.save(
            box.values.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format), file
        )
    except RuntimeError as error:  # After a failed write, torch also fails to close its archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    sizes, name = tuple(box.values.shape), os.path.basename(file.name)
    return StoredBox(box.key, tuple(box.shape), box.offsets, sizes, name, position, file.tell() - position)


def load_boxes(boxes: list[Box], folder: Path) -> None:
    wanted = defaultdict(list)
    for box in boxes:
        wanted[box.key].append(box)
    with reading(folder):
        index = read_index(folder)
        for key, parts in wanted.items():
            if key not in index or index[key][0].shape != tuple(parts[0].shape):
                raise NemoLiteError(
                    f"The checkpoint {folder} is of another model: "
                    f"it has no {key} of shape {tuple(parts[0].shape)}."
                )
            _fill(parts, index[key], folder)


def stored_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time, in the order of their names."""
    with reading(folder):
        for key, stored in sorted(read_index(folder).items()):
            if key.startswith(WEIGHT):
                whole = torch.empty(stored[0].shape)
                _fill([Box(key, whole.shape, (0,) * whole.dim(), whole)], stored, folder)
                yield key.removeprefix(WEIGHT), whole


@torch.no_grad()
def _fill(boxes: list[Box], stored_boxes: list[StoredBox], folder: Path) -> None:
    """Fill boxes of one tensor. A stored box is read once, and only if one of `boxes` overlaps it."""
    missing = sum(box.values.numel() for box in boxes)
    for stored in stored_boxes:
        values = None
        for box in boxes:
            if shared := box.overlap(stored.offsets, stored.sizes).values.numel():
                values = read_box(stored, folder) if values is None else values
                box.fill_from(values, stored.offsets)
                missing -= shared
    if missing:
        raise ValueError(f"its index does not cover {boxes[0].key}")


def _part(values: Tensor, origin: Sequence[int], starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """`origin` is where `values` start in the whole tensor, and `starts` is where the part does."""
    return values[
        tuple(slice(at, at + size) for at, size in zip(map(sub, starts, origin), sizes, strict=True))
    ]
