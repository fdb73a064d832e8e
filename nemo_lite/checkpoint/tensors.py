"""Boxes of named tensors to and from Megatron's `torch_dist` format.

Each rank writes and reads only the boxes that it holds, so host memory falls as ranks are added.
Megatron's own resharding optimizer format gathers a model shard's whole state on every DP rank instead.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nemo_lite.errors import NemoLiteError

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

    @property
    def index(self) -> MetadataIndex:
        return MetadataIndex(self.key, self.offsets)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.values.shape)


def save_boxes(boxes: list[Box], folder: Path, group: dist.ProcessGroup) -> None:
    # With no copy ahead, one box at a time passes through host memory.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    with _plain_errors():
        dcp.save({}, storage_writer=writer, planner=_Saver(boxes), process_group=group)


def load_boxes(boxes: list[Box], folder: Path) -> None:
    try:
        with _plain_errors(), torch.no_grad():
            dcp.load({}, storage_reader=_Reader(folder), planner=_Loader(boxes), no_dist=True)
    except OSError as error:
        raise NemoLiteError(f"Could not read the checkpoint {folder}: {error}") from None


def stored_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time."""
    for key, stored in _Reader(folder).read_metadata().state_dict_metadata.items():
        if key.startswith(WEIGHT):
            whole = torch.empty(stored.size)
            load_boxes([Box(key, whole.shape, (0,) * whole.dim(), whole)], folder)
            yield key.removeprefix(WEIGHT), whole


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _trace = next(iter(error.failures.values()))
        raise OSError(str(cause)) from None


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, boxes: list[Box]) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = {box.index: box for box in boxes}

    def create_local_plan(self) -> planner.SavePlan:
        def item(box: Box) -> planner.WriteItem:
            data = planner.TensorWriteData(
                box.chunk, TensorProperties(box.values.dtype), torch.Size(box.shape)
            )
            return planner.WriteItem(box.index, planner.WriteItemType.SHARD, tensor_data=data)

        self.plan = planner.SavePlan([item(box) for box in self._boxes.values()])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._boxes[index].values


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, boxes: list[Box]) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = {box.index: box for box in boxes}

    def create_local_plan(self) -> planner.LoadPlan:
        assert self.metadata is not None
        items = []
        for box in self._boxes.values():
            stored: Any = self.metadata.state_dict_metadata.get(box.key)
            if stored is None or tuple(stored.size) != tuple(box.shape):
                raise ValueError(
                    f"it has no {box.key} of shape {tuple(box.shape)}, so it is of another model."
                )
            items += create_read_items_for_chunk_list(box.key, stored, [box.chunk])
        return planner.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes[index].values


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        """torch's own reader would run whatever the pickled index names."""
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    _RECORDS = "torch.distributed.checkpoint.metadata"
    _ALLOWED = frozenset(
        [("torch", "Size"), ("torch", "float32"), ("torch.serialization", "_get_layout")]
        + [("pathlib", "PosixPath"), ("pathlib._local", "PosixPath")]
        + [("torch.distributed.checkpoint.filesystem", "_StorageInfo")]
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._ALLOWED or (module == self._RECORDS and name in _RECORD_NAMES):
            return super().find_class(module, name)
        raise NemoLiteError(
            f"The checkpoint's index names {module}.{name}, which is not loaded: it could run code."
        )


_RECORD_NAMES = (
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorStorageMetadata",
    "ChunkStorageMetadata",
    "TensorProperties",
    "_MEM_FORMAT_ENCODING",
)
