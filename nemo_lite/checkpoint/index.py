"""`.metadata`, the index of Megatron's `torch_dist` format: where each stored box of each tensor lies."""

import os
import pickle
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint.filesystem import _StorageInfo

INDEX = ".metadata"


@dataclass(frozen=True)
class StoredBox:
    """A box of the fp32 tensor `key`, saved as `length` bytes from `position` of `file`."""

    key: str
    shape: tuple[int, ...]  # This is the whole tensor's shape.
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    position: int
    length: int


def write_index(folder: Path, boxes: list[StoredBox]) -> None:
    tensors: dict[str, Any] = {}
    places, fp32 = {}, records.TensorProperties(torch.float32)
    for box in boxes:
        tensor = tensors.setdefault(box.key, records.TensorStorageMetadata(fp32, torch.Size(box.shape), []))
        place = records.MetadataIndex(box.key, box.offsets, len(tensor.chunks))
        places[place] = _StorageInfo(box.file, box.position, box.length)
        tensor.chunks.append(records.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
    for key, tensor in tensors.items():
        stored = sum(chunk.sizes.numel() for chunk in tensor.chunks)
        assert stored == tensor.size.numel(), f"The ranks saved {stored} values of {key}, {tensor.size}."
    (folder / INDEX).write_bytes(pickle.dumps(records.Metadata(tensors, None, places, version="1.0.0")))


def read_index(folder: Path) -> dict[str, list[StoredBox]]:
    with (folder / INDEX).open("rb") as file:
        index = _InertUnpickler(file).load()
    places = {(place.fqn, place.offset): stored for place, stored in index.storage_data.items()}
    boxes = defaultdict(list)
    for key, tensor in index.state_dict_metadata.items():
        for chunk in tensor.chunks:
            place = places[key, chunk.offsets]
            where = os.path.basename(place.relative_path), place.offset, place.length
            boxes[key].append(StoredBox(key, tensor.size, chunk.offsets, chunk.sizes, *where))
    return dict(boxes)


class _Record:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _InertUnpickler(pickle.Unpickler):
    """It imports nothing: torch's classes become bare records, whichever version wrote them."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "torch":
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which is not plain data")
        return tuple if name == "Size" else type(name, (_Record,), {})
