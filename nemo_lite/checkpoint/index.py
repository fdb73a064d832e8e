"""`.metadata`, the index of Megatron's `torch_dist` format: where each stored box of each tensor lies."""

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
class Chunk:
    """A box of the fp32 tensor `key`, saved as `length` bytes from `position` of `file`."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    position: int
    length: int


def write_index(folder: Path, chunks: list[Chunk]) -> None:
    tensors: dict[str, Any] = {}
    places = {}
    for chunk in chunks:
        empty = records.TensorStorageMetadata(
            records.TensorProperties(torch.float32), torch.Size(chunk.shape), []
        )
        boxes = tensors.setdefault(chunk.key, empty).chunks
        place = records.MetadataIndex(chunk.key, chunk.offsets, len(boxes))
        places[place] = _StorageInfo(chunk.file, chunk.position, chunk.length)
        boxes.append(records.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes)))
    for key, tensor in tensors.items():
        stored = sum(box.sizes.numel() for box in tensor.chunks)
        assert stored == tensor.size.numel(), f"The ranks saved {stored} values of {key}, {tensor.size}."
    (folder / INDEX).write_bytes(pickle.dumps(records.Metadata(tensors, None, places, version="1.0.0")))


def read_index(folder: Path) -> dict[str, list[Chunk]]:
    with (folder / INDEX).open("rb") as file:
        index = _InertUnpickler(file).load()
    places = {(place.fqn, place.offset): stored for place, stored in index.storage_data.items()}
    chunks = defaultdict(list)
    for key, tensor in index.state_dict_metadata.items():
        for box in tensor.chunks:
            at = places[key, box.offsets]
            name = Path(at.relative_path).name
            chunks[key].append(Chunk(key, tensor.size, box.offsets, box.sizes, name, at.offset, at.length))
    return dict(chunks)


class _Record:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing: torch's classes become bare records, so the torch that wrote them does not matter."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "torch":
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which could run code")
        return tuple if name == "Size" else type(name, (_Record,), {})
