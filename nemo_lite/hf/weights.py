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
from nemo_lite.families.splitting import check_blocks
from nemo_lite.families.table import SCORE, Table
from nemo_lite.families.trained import token_tables
from nemo_lite.hf import nf4
from nemo_lite.hf.adapter import ADAPTER_WEIGHTS
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.fingerprint import check_base
from nemo_lite.hf.merge import merged
from nemo_lite.hf.quantized_files import QuantizedTensor
from nemo_lite.hf.source import ModelSource
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class InitialWeights:
    table: Table
    files: dict[str, Path]  # The tensors that are not here are drawn from the seed.
    seed: int
    init_std: float
    carried: tuple[str, ...]  # Stored tensors that are no part of the model that we train.
    quantized: dict[str, QuantizedTensor]
    adapter: AdapterWeights | None = None
    # With these settings the adapter's factors are the run's first ones. Without, it is merged into the base.
    lora: PeftSettings | None = None
    is_quantized: bool = False  # Whether the projections are read as the values that NF4 would hold.
    new_token_ids: tuple[int, ...] = ()
    resized: tuple[str, ...] = ()  # The tensors that have more rows in the table than in their files.
    embedding_and_head: tuple[str, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)  # A head that was tied is read from the embedding.

    @classmethod
    def find(
        cls,
        source: ModelSource,
        model: Architecture,
        table: Table,
        keep_head: bool,
        seed: int,
        lora: PeftSettings | None = None,
        cache: Path | None = None,
    ) -> "InitialWeights":
        """Check the files' headers against the table, before any weight is read. `cache` keeps hashes."""
        check_base(source, cache)
        shapes = {name: row.shape for name, row in table.items()}
        model, stored, adapter = model.as_stored(source.tensors), dict(source.tensors), None
        aliases = {model.lm_head: model.embedding} if source.is_untied else {}
        stored |= {name: stored[other] for name, other in aliases.items() if other in stored}
        if source.adapter is not None:
            adapter = AdapterWeights.match(source.adapter, model)
            path = source.adapter.folder / ADAPTER_WEIGHTS
            stored |= {name: (path, source.adapter.shapes[key]) for name, key in adapter.whole.items()}
        growable = set(token_tables(model) if source.new_token_ids or adapter else ())
        if adapter and not source.new_token_ids:
            # PEFT stores the embedding and the head that it resized, but not Gemma's second table.
            growable -= {model.embedding, model.lm_head} - adapter.rows.keys()
        if not keep_head:
            stored.pop(SCORE, None)
        resized = []
        for name, (path, shape) in stored.items():
            if name in shapes and shape != shapes[name]:
                if name not in growable or shape[0] > shapes[name][0] or shape[1:] != shapes[name][1:]:
                    raise NemoLiteError(
                        f"{path}: {name} has the shape {shape}, but the config gives {shapes[name]}."
                    )
                resized.append(name)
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
        # A run that continues such an adapter quantizes the base itself.
        was_quantized = bool(source.adapter and source.adapter.notes.quantize)
        weights = cls(
            table,
            files,
            seed,
            model.init_std,
            carried,
            source.quantized,
            adapter,
            lora,
            is_quantized=source.rounds_to_nf4 or (was_quantized and not lora),
            new_token_ids=source.new_token_ids,
            resized=tuple(resized),
            embedding_and_head=(model.embedding, model.lm_head),
            aliases=aliases,
        )
        if weights.is_quantized:
            check_blocks(table.values(), Layout(), nf4.BLOCK)
        has_both = model.tied and model.lm_head in source.tensors and SCORE not in shapes
        has_both &= not (adapter and model.embedding in adapter.whole)
        if has_both and not torch.equal(*map(weights.read_stored, weights.embedding_and_head)):
            raise NemoLiteError(
                f"model.path: {source.name} sets tie_word_embeddings, but its {model.lm_head} differs from "
                "its embedding. Set tie_word_embeddings to false in its config.json."
            )
        return weights

    @contextmanager
    def open(self, name: str, device: torch.device | str = "cpu") -> Iterator[Any]:
        """The tensor, to be sliced and sent to `device`. If it needs no edit, only the slices are read."""
        row, adapter = self.table.get(name), self.adapter
        with self._open_stored(name, device) as values:
            rounds = self.is_quantized and row is not None and row.is_projection
            # The run trains its own factors beside the base. It has none for a carried tensor.
            update = adapter.update_of(name) if adapter and (not self.lora or row is None) else None
            if row is None and update:
                weight = values[:]
                values = merged(weight.flatten(1), update, dtype=weight.dtype).view_as(weight)
            elif row and (rounds or update):
                values = merged(
                    values[:], update, rounds_to_nf4=rounds, is_transposed=row.is_transposed, device=device
                )
            if adapter and self.lora and ".lora_" in name:
                values = adapter.continued(name, values, self.lora)
            if row and name in self.resized:
                values = with_mean_rows(values[:], row.shape[0])
            if adapter and name in adapter.rows:
                values = adapter.with_trained_rows(name, values[:])
            if (ids := self.new_token_ids) and row and name in self.embedding_and_head:
                # The spare rows that they take were never trained.
                values = values[:].clone()
                values[list(ids)] = _mean(values[: min(ids)])
            yield values

    @contextmanager
    def _open_stored(self, name: str, device: torch.device | str = "cpu") -> Iterator[Any]:
        if name not in self.files:
            yield self._draw(name, device)
        elif self.adapter and name in self.adapter.whole:
            yield self.adapter.adapter.read(self.adapter.whole[name])
        elif name in self.quantized:
            yield self.quantized[name]
        else:
            with safe_open(self.files[name], "pt") as file:
                yield file.get_slice(self.aliases.get(name, name))

    def read(self, name: str) -> Tensor:
        with self.open(name) as stored:
            return stored[()]  # This is all of it, also of a scalar.

    def read_stored(self, name: str, box: tuple[slice, ...] = ()) -> Tensor:
        """The tensor as its file has it, with no update, rounding or new rows."""
        with self._open_stored(name) as stored:
            return stored[box]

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


def with_mean_rows(rows: Tensor, count: int) -> Tensor:
    """The table with at least `count` rows. Those that it gains start at its mean row."""
    return torch.cat([rows, _mean(rows).expand(max(count - len(rows), 0), *rows.shape[1:])])


def _mean(rows: Tensor) -> Tensor:
    return rows.mean(0, dtype=torch.float32).to(rows.dtype)


def _hashed_uniform(count: int, seed: int, device: torch.device | str) -> Tensor:
    """Values from -1 to 1. Experts are too many to draw on the host, and any device hashes alike."""
    bits = torch.arange(seed << 30, (seed << 30) + count, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85):
        bits *= multiplier  # The product wraps around.
        bits ^= bits >> 32
    return (bits.mul_(0x1C69B3F74AC4AE35) >> 40).float().div_(2**23)
