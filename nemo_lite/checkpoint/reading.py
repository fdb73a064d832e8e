"""Read a checkpoint's files without running any code in them. A corrupt file raises `Damaged`."""

import io
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_lite.checkpoint.index import StoredBox
from nemo_lite.support.errors import NemoLiteError

_BYTES_AT_ONCE = 2**20


class Damaged(NemoLiteError):
    """A checkpoint's files are not what was saved, so an older checkpoint may serve in its place."""


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (NemoLiteError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle or archive can raise almost any type.
        raise Damaged(f"Could not read the checkpoint {folder}, which is damaged: {error}.") from None


def read_box(stored: StoredBox, folder: Path) -> Tensor:
    """A box is a `torch.save` archive of one contiguous tensor.

    The index has the shape, so only the values are read. Unlike torch's reader, `zipfile` checks their CRC.
    """
    values = torch.empty(stored.sizes, dtype=torch.float32)
    content = values.view(-1).view(torch.uint8).numpy()
    try:
        with (
            (folder / stored.file).open("rb", buffering=0) as file,
            zipfile.ZipFile(_FileSlice(file.fileno(), stored.position, stored.length)) as archive,
        ):
            entry: Any = archive.open("archive/data/0")
            starts = range(0, len(content), _BYTES_AT_ONCE)
            count = sum(entry.readinto(content[start : start + _BYTES_AT_ONCE]) for start in starts)
            if count == len(content) and not entry.read(1):
                return values
    except (zipfile.BadZipFile, KeyError):
        pass
    raise ValueError(f"the values of {stored.key} in {stored.file} are not those that were saved")


def load_plain(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise ValueError(f"{path.name} is not what was saved")
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path.name} holds more than plain data") from None


class _FileSlice(io.RawIOBase):
    """`length` bytes of an open file, as a file of their own."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length, self._position = descriptor, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        content = os.pread(
            self._descriptor, left if size < 0 else min(size, left), self._start + self._position
        )
        self._position += len(content)
        return content
