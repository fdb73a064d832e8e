"""The weights that a run starts from, read one box of one tensor at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import SCORE, Table
from nemo_lite.hf.packed import Packed
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.cache import cached, file_hash
from nemo_lite.support.errors import NemoLiteError

# Stored checkpoints hold these families' fingerprints, which therefore must not gain a part.
_DESCRIBED_BY_THE_NUMBERS = ("llama", "mistral", "qwen2", "qwen3")
# RoPE is hashed in rounded form, and the scores' window is dropped where no row is longer than it.
_NOT_TRAITS = ("rope", "scores", "spelling", "context_length", "carried")


@dataclass(frozen=True)
class InitialWeights:
    table: Table
    files: dict[str, Path]  # The tensors that are not here are drawn from the seed.
    seed: int
    init_std: float
    carried: tuple[str, ...]  # Stored tensors that are no part of the model that we train.
    packed: dict[str, Packed]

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
            if (
                name not in shapes
                and name not in (model.lm_head, SCORE)
                and not name.endswith("inv_freq")
                and not name.startswith(model.carried)
            ):
                raise NemoLiteError(f"{path} holds {name}, which a model of this config does not have.")
        missing = [name for name in shapes if name not in stored and name != SCORE and ".lora_" not in name]
        if missing == [model.lm_head] and SCORE in source.tensors:
            raise NemoLiteError(
                f"model.path: {source.name} has a score head in place of the language head "
                "that this task trains."
            )
        if missing and not source.is_random:
            raise NemoLiteError(
                f"model.path: {source.name} lacks {len(missing)} tensor(s), such as {missing[0]}."
            )
        carried = tuple(name for name in stored if name.startswith(model.carried))
        files = {name: path for name, (path, _) in stored.items()}
        weights = cls(table, files, seed, model.init_std, carried, source.packed)
        has_both = model.tied and model.lm_head in stored and SCORE not in shapes
        if has_both and not torch.equal(weights.read(model.lm_head), weights.read(model.embedding)):
            raise NemoLiteError(
                f"model.path: {source.name} sets tie_word_embeddings, but its {model.lm_head} differs from "
                "its embedding. Set tie_word_embeddings to false in its config.json."
            )
        return weights

    @contextmanager
    def open(self, name: str, device: torch.device | str = "cpu") -> Iterator[Any]:
        """The tensor, to be sliced.

        Of a stored one only the slices are read. `device` is where it will go.
        """
        if name in self.packed:
            yield self.packed[name]
        elif name in self.files:
            with safe_open(self.files[name], "pt") as file:
                yield file.get_slice(name)
        else:
            yield self._draw(name, device)

    def read(self, name: str) -> Tensor:
        with self.open(name) as stored:
            return stored[:]

    def _draw(self, name: str, device: torch.device | str) -> Tensor:
        """Seeded by the tensor's name, so that every layout draws the same model."""
        row, seed = self.table[name], xxhash.xxh32_intdigest(name.encode(), self.seed)
        if row.expert is not None and row.start == "normal":
            return _hashed_uniform(row.size, seed, device).view(row.shape).mul_(self.init_std * 3**0.5)
        generator, values = torch.Generator().manual_seed(seed), torch.empty(row.shape)
        if row.start == "lora_a":
            bound = row.shape[-1] ** -0.5
            return values.uniform_(-bound, bound, generator=generator)
        if row.start == "normal":
            return values.normal_(0, self.init_std, generator=generator)
        return values.fill_(row.start == "ones")


def _hashed_uniform(count: int, seed: int, device: torch.device | str) -> Tensor:
    """Values from -1 to 1.

    Experts are too many to draw on the host, and a hash gives the same on any device.
    """
    bits = torch.arange(seed << 30, (seed << 30) + count, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85):
        bits *= multiplier  # The product wraps around.
        bits ^= bits >> 32
    return (bits.mul_(0x1C69B3F74AC4AE35) >> 40).float().div_(2**23)


def _traits(description: Any) -> Any:
    """The fields that differ from their defaults, so that a field added later changes no fingerprint."""
    if not is_dataclass(description):
        return [_traits(each) for each in description] if isinstance(description, tuple) else description
    values = {
        field.name: getattr(description, field.name)
        for field in fields(description)
        if getattr(description, field.name) != field.default
    }
    return {name: _traits(value) for name, value in values.items() if name not in _NOT_TRAITS}


def fingerprint(source: ModelSource, model: Architecture, seed: int, cache: Path) -> str:
    """Tells one model from another, wherever its files lie."""
    attention = model.layers[0].attention
    numbers = (attention.heads, attention.kv_heads, model.norm_eps, model.tied, model.shapes(None))
    # Rounded, because the last bits of a power differ between processors.
    rope = [f"{value:.3g}" for value in (*attention.rope.frequencies, attention.rope.scale)]
    weights = (
        [seed, model.init_std] if source.is_random else [_file_hash(f, cache) for f in source.weight_files]
    )
    traits = [] if model.model_type in _DESCRIBED_BY_THE_NUMBERS else [_traits(model), attention.scores.scale]
    return xxhash.xxh3_128_hexdigest(json.dumps([numbers, rope, weights, *traits]).encode())


def _file_hash(path: Path, cache: Path) -> str:
    status = path.stat()
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return cached(cache / "weight_hashes", stamp, lambda _: file_hash(path)).summary
