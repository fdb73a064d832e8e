"""The weights that a run starts from, read one box of one tensor at a time."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from nemo_lite.families.architecture import EMBEDDING, LM_HEAD, SCORE, Architecture
from nemo_lite.families.trained import Shapes
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class InitialWeights:
    shapes: Shapes
    files: dict[str, Path]  # the tensors that are not here are drawn from the seed
    seed: int
    init_std: float

    @classmethod
    def find(
        cls, source: ModelSource, model: Architecture, shapes: Shapes, keep_head: bool, seed: int
    ) -> "InitialWeights":
        """Check the files' headers against `shapes`, before any weight is read."""
        stored = {name: entry for name, entry in source.tensors.items() if keep_head or name != SCORE}
        for name, (path, shape) in stored.items():
            if name in shapes and shape != shapes[name]:
                raise NemoLiteError(
                    f"{path}: {name} has the shape {shape}, but the config gives {shapes[name]}."
                )
            if name not in shapes and name not in (LM_HEAD, SCORE) and not name.endswith("inv_freq"):
                raise NemoLiteError(f"{path} holds {name}, which a model of this config does not have.")
        missing = [name for name in shapes if name not in stored and name != SCORE and ".lora_" not in name]
        if missing == [LM_HEAD] and SCORE in source.tensors:
            raise NemoLiteError(
                f"model.path: {source.name} has a score head in place of the language head "
                "that this task trains."
            )
        if missing and not source.is_random:
            raise NemoLiteError(
                f"model.path: {source.name} lacks {len(missing)} tensor(s), such as {missing[0]}."
            )
        weights = cls(shapes, {name: path for name, (path, _) in stored.items()}, seed, model.init_std)
        has_both = model.tied and LM_HEAD in stored and SCORE not in shapes
        if has_both and not torch.equal(weights.read(LM_HEAD), weights.read(EMBEDDING)):
            raise NemoLiteError(
                f"model.path: {source.name} sets tie_word_embeddings, but its {LM_HEAD} differs from "
                "its embedding. Set tie_word_embeddings to false in its config.json."
            )
        return weights

    @contextmanager
    def open(self, name: str) -> Iterator[Any]:
        """The tensor, to be sliced. Of a stored one only the slices are read."""
        if name in self.files:
            with safe_open(self.files[name], "pt") as file:
                yield file.get_slice(name)
        else:
            yield self._draw(name)

    def read(self, name: str) -> Tensor:
        with self.open(name) as stored:
            return stored[:]

    def _draw(self, name: str) -> Tensor:
        """Seeded by the tensor's name, so that every layout draws the same model."""
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), self.seed))
        values = torch.empty(self.shapes[name])
        if name.endswith(("bias", "lora_B.weight")):
            return values.zero_()
        if name.endswith("lora_A.weight"):
            bound = values.shape[1] ** -0.5
            return values.uniform_(-bound, bound, generator=generator)
        return values.fill_(1) if values.dim() == 1 else values.normal_(0, self.init_std, generator=generator)


def fingerprint(source: ModelSource, model: Architecture, seed: int, cache: Path) -> str:
    """Tells one model from another, wherever its files lie."""
    numbers = (model.heads, model.kv_heads, model.norm_eps, model.tied, model.shapes(None))
    # Rounded, because the last bits of a power differ between processors.
    rope = [f"{value:.3g}" for value in (*model.rope_frequencies, model.rope_scale)]
    weights = (
        [seed, model.init_std] if source.is_random else [_file_hash(f, cache) for f in source.weight_files]
    )
    return xxhash.xxh3_128_hexdigest(json.dumps([numbers, rope, weights]).encode())


def _file_hash(path: Path, cache: Path) -> str:
    status = path.stat()
    stamp = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    note = cache / "weight_hashes" / xxhash.xxh3_128_hexdigest(stamp.encode())
    if note.exists() and len(known := note.read_text()) == 32:
        return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(digest)
    return digest
