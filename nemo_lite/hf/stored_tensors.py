"""One tensor of a safetensors file, at a cost that does not grow with the file's other tensors."""

import json
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

if TYPE_CHECKING:
    from torch import Tensor


def mapped_tensor(path: Path, name: str) -> "Tensor":
    """Only the values that are used are read. They leave the memory with the tensor, and edits stay in it.

    `safe_open` would parse the whole header each time, which takes minutes for a model with experts. A file
    that stayed open would keep all its pages in this process.
    """
    import torch

    status = path.stat()
    start, stop, dtype, shape = _places(path, status.st_size, status.st_ctime_ns)[name]
    storage = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=status.st_size)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage[start:stop]).view(shape)


@lru_cache(1024)
def _places(path: Path, _size: int, _changed_at: int) -> dict[str, tuple[Any, ...]]:
    """Each tensor's range of bytes, dtype and shape. safetensors checks the header."""
    with safe_open(path, "pt") as tensors, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first, places = file.tell(), {}
        for name in tensors.keys():  # noqa: SIM118
            tensor, (start, stop) = tensors.get_tensor(name), header[name]["data_offsets"]
            places[name] = first + start, first + stop, tensor.dtype, tensor.shape
    return places
