"""The weights that a run starts from, read one box of one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import SCORE, Table
from nemo_lite.hf import nf4
from nemo_lite.hf.adapter import ADAPTER_WEIGHTS
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.packed import Packed
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class InitialWeights:
    table: Table
    files: dict[str, Path]  # The tensors that are not here are drawn from the seed.
    seed: int
    init_std: float
    carried: tuple[str, ...]  # Stored tensors that are no part of the model that we train.
    packed: dict[str, Packed]
    adapter: AdapterWeights | None = None
    # With these settings the adapter's factors are the run's first ones. Without, it is merged into the base.
    goes_on_with: PeftSettings | None = None
    is_quantized: bool = False  # Whether the projections are read as the values that NF4 would hold.
    new_token_ids: tuple[int, ...] = ()
    # For each tensor that gets the new tokens, how many rows it has with them.
    vocabulary_rows: dict[str, int] = field(default_factory=dict)

    @classmethod
    def find(
        cls,
        source: ModelSource,
        model: Architecture,
        table: Table,
        keep_head: bool,
        seed: int,
        goes_on_with: PeftSettings | None = None,
    ) -> "InitialWeights":
        """Check the files' headers against the table, before any weight is read."""
        shapes = {name: row.shape for name, row in table.items()}
        model, stored, adapter = model.as_stored(source.tensors), dict(source.tensors), None
        if source.adapter is not None:
            adapter = AdapterWeights.match(source.adapter, model)
            path = source.adapter.folder / ADAPTER_WEIGHTS
            stored |= {name: (path, source.adapter.shapes[key]) for name, key in adapter.whole.items()}
        if not keep_head:
            stored.pop(SCORE, None)
        vocabulary = (model.embedding, model.lm_head) if source.new_token_ids else ()
        for name, (path, shape) in stored.items():
            grows = name in vocabulary and shape[0] >= min(source.new_token_ids)
            if name in shapes and shape != shapes[name] and not (grows and shape[1:] == shapes[name][1:]):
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
        weights = cls(
            table,
            files,
            seed,
            model.init_std,
            carried,
            source.packed,
            adapter,
            goes_on_with,
            # A run that goes on with the adapter quantizes the base itself.
            is_quantized=source.rounds_to_nf4
            or bool(source.adapter and source.adapter.notes.quantize and not goes_on_with),
            new_token_ids=source.new_token_ids,
            vocabulary_rows=dict.fromkeys(vocabulary, model.vocab_size),
        )
        has_both = model.tied and model.lm_head in source.tensors and SCORE not in shapes
        if has_both and not torch.equal(weights.read(model.lm_head), weights.read(model.embedding)):
            raise NemoLiteError(
                f"model.path: {source.name} sets tie_word_embeddings, but its {model.lm_head} differs from "
                "its embedding. Set tie_word_embeddings to false in its config.json."
            )
        return weights

    @contextmanager
    def open(self, name: str, device: torch.device | str = "cpu") -> Iterator[Any]:
        """The tensor, to be sliced and sent to `device`. If it needs no edit, only the slices are read."""
        with self._open_unedited(name, device) as values:
            if self.is_quantized and name in self.table and self.table[name].is_projection:
                values = nf4.round_trip(values[:], self.table[name].is_transposed)
            if self.adapter and self.goes_on_with and ".lora_" in name:
                values = self.adapter.continued(name, values, self.goes_on_with)
            elif self.adapter and not self.goes_on_with and self.adapter.adapts(name):
                values = self.adapter.merged(name, values[:])
            if name in self.vocabulary_rows:
                values = _with_new_rows(values[:], self.vocabulary_rows[name], self.new_token_ids)
            yield values

    @contextmanager
    def _open_unedited(self, name: str, device: torch.device | str) -> Iterator[Any]:
        if name not in self.files:
            yield self._draw(name, device)
        elif self.adapter and name in self.adapter.whole:
            yield self.adapter.read_whole(name)
        elif name in self.packed:
            yield self.packed[name]
        else:
            with safe_open(self.files[name], "pt") as file:
                yield file.get_slice(name)

    def read(self, name: str) -> Tensor:
        with self.open(name) as stored:
            return stored[()]  # This is all of it, also of a scalar.

    def _draw(self, name: str, device: torch.device | str) -> Tensor:
        """The seed includes the tensor's name, so that every layout draws the same model."""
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


def _with_new_rows(rows: Tensor, count: int, new_token_ids: tuple[int, ...]) -> Tensor:
    """A new token starts at the mean of the tokens before it. Spare rows above those were never trained."""
    mean = rows[: min(new_token_ids)].mean(0, dtype=torch.float32).to(rows.dtype)
    grown = torch.cat([rows, mean.expand(count - len(rows), -1)])
    grown[list(new_token_ids)] = mean
    return grown


def _hashed_uniform(count: int, seed: int, device: torch.device | str) -> Tensor:
    """Values from -1 to 1. Experts are too many to draw on the host, and any device hashes alike."""
    bits = torch.arange(seed << 30, (seed << 30) + count, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85):
        bits *= multiplier  # The product wraps around.
        bits ^= bits >> 32
    return (bits.mul_(0x1C69B3F74AC4AE35) >> 40).float().div_(2**23)
