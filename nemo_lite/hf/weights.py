"""The weights that a run starts from, read one box of one tensor at a time."""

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

from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import EMBEDDING, LM_HEAD, SCORE, Table
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.cache import cached, file_hash
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class InitialWeights:
    table: Table
    files: dict[str, Path]  # The tensors that are not here are drawn from the seed.
    seed: int
    init_std: float

    @classmethod
    def find(
        cls, source: ModelSource, model: Architecture, table: Table, keep_head: bool, seed: int
    ) -> "InitialWeights":
        """Check the files' headers against the table, before any weight is read."""
        shapes = {name: row.shape for name, row in table.items()}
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
        weights = cls(table, {name: path for name, (path, _) in stored.items()}, seed, model.init_std)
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
        row = self.table[name]
        values = torch.empty(row.shape)
        if row.start == "lora_a":
            bound = row.shape[-1] ** -0.5
            return values.uniform_(-bound, bound, generator=generator)
        if row.start == "normal":
            return values.normal_(0, self.init_std, generator=generator)
        return values.fill_(row.start == "ones")


def fingerprint(source: ModelSource, model: Architecture, seed: int, cache: Path) -> str:
    """Tells one model from another, wherever its files lie."""
    attention = model.layers[0].attention
    numbers = (attention.heads, attention.kv_heads, model.norm_eps, model.tied, model.shapes(None))
    # Rounded, because the last bits of a power differ between processors.
    rope = [f"{value:.3g}" for value in (*attention.rope.frequencies, attention.rope.scale)]
    weights = (
        [seed, model.init_std] if source.is_random else [_file_hash(f, cache) for f in source.weight_files]
    )
    return xxhash.xxh3_128_hexdigest(json.dumps([numbers, rope, weights]).encode())


def _file_hash(path: Path, cache: Path) -> str:
    status = path.stat()
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return cached(cache / "weight_hashes", stamp, lambda _: file_hash(path)).summary
