"""Write an export's folder, so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_lite.hf.config_file import with_dtype
from nemo_lite.hf.locate import WEIGHTS, WEIGHTS_INDEX, has_weights
from nemo_lite.hf.reference import REFERENCE_FILE
from nemo_lite.hf.side_files import SIDE_FILES, dump_json, read_json
from nemo_lite.support import files
from nemo_lite.support.errors import NemoLiteError

SHARD_BYTES = 2**30  # At most this much, and one more tensor, waits in host memory.
_WEIGHT_FILES = [WEIGHTS, WEIGHTS_INDEX, "model-*-of-*.safetensors"]
_WRITTEN = ["config.json", *SIDE_FILES, REFERENCE_FILE, *_WEIGHT_FILES, "adapter"]
Tensors = Iterable[tuple[str, Tensor]]


@contextmanager
def model_folder(folder: Path, side_files: dict[str, bytes]) -> Iterator[Path]:
    """A draft that takes the folder's place, once the caller has added the weights."""
    folder, threads = folder.expanduser().resolve(), torch.get_num_threads()
    if Path.cwd().is_relative_to(folder):
        raise NemoLiteError(f"An export replaces its folder, so it cannot go to the working one, {folder}.")
    # torchrun gives a rank one thread, but the other ranks only wait while the first one exports.
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    try:
        with files.whole_folder(folder) as draft:
            files.check_replaceable(folder, "a model", has_weights(folder))
            _keep_other_files(folder, draft, [*_WRITTEN, *side_files])
            files.write_files(draft, side_files)
            yield draft
    except (OSError, SafetensorError) as error:
        raise NemoLiteError(f"Could not write {folder}: {error}.") from None
    finally:
        torch.set_num_threads(threads)


def _keep_other_files(folder: Path, draft: Path, written: list[str]) -> None:
    """Copy what an export does not write, such as a model card that the user put beside an earlier one."""
    ours = {path for pattern in written for path in folder.glob(pattern)}

    def ignore(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in ours]

    if folder.exists():
        shutil.copytree(folder, draft, symlinks=True, ignore=ignore, dirs_exist_ok=True)


def set_dtype(folder: Path, dtype: torch.dtype) -> None:
    path = folder / "config.json"
    path.write_bytes(dump_json(with_dtype(read_json(path), str(dtype).removeprefix("torch."))))


def write_shards(folder: Path, tensors: Tensors) -> None:
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total = flushed = 0

    def flush() -> None:
        save_tensors(waiting, folder / str(len(shards)))
        shards.append(list(waiting))
        waiting.clear()

    for name, tensor in tensors:
        stored = tensor.cpu().contiguous()
        if waiting and total - flushed + stored.nbytes > SHARD_BYTES:
            flush()
            flushed = total
        waiting[name] = stored
        total += stored.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file(tensors, path, metadata={"format": "pt"} | (metadata or {}))
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the file's owner read it.
    if metadata:
        # safetensors writes its entries in a random order, and the file's hash is the adapter's identity.
        with path.open("r+b") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            file.seek(8)
            file.write(json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode())
