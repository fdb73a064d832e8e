"""The weights that a run starts from. A rank reads only its own slice of each tensor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.splitting import check_blocks
from nemo_lite.families.table import SCORE, Table, TensorRow
from nemo_lite.families.trained import token_tables
from nemo_lite.hf import nf4
from nemo_lite.hf.adapter import ADAPTER_WEIGHTS
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.fingerprint import check_base
from nemo_lite.hf.merge import merged
from nemo_lite.hf.quantized_files import QuantizedTensor
from nemo_lite.hf.source import Headers, ModelSource
from nemo_lite.hf.stored_tensors import mapped_tensor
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
    adapter: AdapterWeights | None
    # The settings of a run that continues the adapter. If they are None, it is merged into the base.
    lora: PeftSettings | None
    rounds_to_nf4: bool  # Whether the projections are read as the values that NF4 would hold.
    new_token_ids: tuple[int, ...]
    resized: list[str]  # The tensors that have more rows in the table than in their files.
    embedding_and_head: tuple[str, str]
    aliases: dict[str, str]  # If an adapter unties the head, it is read from the embedding.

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
        model, stored, adapter = model.with_stored_names(source), dict(source.tensors), None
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
        resized = _check_shapes(stored, table, model, growable)
        _check_complete(stored, table, model, source)
        # A run that continues a QLoRA adapter quantizes the base itself.
        was_quantized = bool(source.adapter and source.adapter.notes.quantize)
        weights = cls(
            table=table,
            files={name: path for name, (path, _) in stored.items()},
            seed=seed,
            init_std=model.init_std,
            carried=tuple(name for name in stored if name.startswith(model.carried)),
            quantized=source.quantized,
            adapter=adapter,
            lora=lora,
            rounds_to_nf4=source.rounds_to_nf4 or (was_quantized and not lora),
            new_token_ids=source.new_token_ids,
            resized=resized,
            embedding_and_head=(model.embedding, model.lm_head),
            aliases=aliases,
        )
        if weights.rounds_to_nf4:
            check_blocks(table.values(), Layout(), nf4.BLOCK)
        has_both = model.tied and model.lm_head in source.tensors and SCORE not in table
        has_both &= not (adapter and model.embedding in adapter.whole)
        if has_both and not torch.equal(*map(weights.read_stored, weights.embedding_and_head)):
            raise NemoLiteError(
                f"model.path: {source.name} sets tie_word_embeddings, but its {model.lm_head} differs from "
                "its embedding. Set tie_word_embeddings to false in its config.json."
            )
        return weights

    def sliceable(self, name: str, device: torch.device | str = "cpu") -> Any:
        """The tensor, to be sliced and sent to `device`. If it needs no edit, only the slices are read."""
        row, adapter = self.table.get(name), self.adapter
        values = self._stored(name, device)
        rounds = self.rounds_to_nf4 and row is not None and row.is_projection
        # A run that continues the adapter keeps it unmerged, except in the tensors that it only carries.
        update = adapter.update_of(name) if adapter and (not self.lora or row is None) else None
        if row is None and update:
            weight = values[:]
            values = merged(weight.flatten(1), update, dtype=weight.dtype).view_as(weight)
        elif row and (rounds or update):
            values = merged(values[:], update, rounds, row.is_transposed, device=device)
        if adapter and self.lora and ".lora_" in name:
            values = adapter.continued(name, values, self.lora)
        if row and name in self.resized:
            values = with_mean_rows(values[:], row.shape[0])
        if adapter and name in adapter.rows:
            values = adapter.with_trained_rows(name, values[:])
        if (ids := self.new_token_ids) and row and name in self.embedding_and_head:
            # New tokens may take spare rows, which were never trained. So they start at the mean too.
            values = values[:].clone()
            values[list(ids)] = _mean(values[: min(ids)])
        return values

    def _stored(self, name: str, device: torch.device | str = "cpu") -> Any:
        if name not in self.files:
            return self.draw(self.table[name], device)
        if self.adapter and name in self.adapter.whole:
            return self.adapter.adapter.read(self.adapter.whole[name])
        if name in self.quantized:
            return self.quantized[name]
        return mapped_tensor(self.files[name], self.aliases.get(name, name))

    def read(self, name: str) -> Tensor:
        return self.sliceable(name)[()]  # This is all of it, also of a scalar.

    def read_stored(self, name: str, box: tuple[slice, ...] = ()) -> Tensor:
        """The tensor as its file has it, with no update, rounding or new rows."""
        return self._stored(name)[box]

    def draw(self, row: TensorRow, device: torch.device | str = "cpu") -> Tensor:
        """Random values. The seed includes the tensor's name, so that every layout draws the same model."""
        seed = xxhash.xxh32_intdigest(row.name.encode(), self.seed)
        if row.expert is not None and row.start == "normal":
            return _hashed_uniform(row.size, seed, device).view(row.shape).mul_(self.init_std * 3**0.5)
        generator, values = torch.Generator().manual_seed(seed), torch.empty(row.shape)
        if row.start == "lora_a":
            bound = row.shape[-1] ** -0.5
            return values.uniform_(-bound, bound, generator=generator)
        if row.start == "normal":
            return values.normal_(0, self.init_std, generator=generator)
        return values.fill_(row.start == "ones")


def _check_shapes(stored: Headers, table: Table, model: Architecture, growable: set[str]) -> list[str]:
    """This returns the tensors that must grow, as they have fewer rows in their files than in the table."""
    resized = []
    for name, (path, shape) in stored.items():
        if name not in table:
            is_unused = name in (model.lm_head, SCORE) or name.endswith("inv_freq")
            if not is_unused and not name.startswith(model.carried):
                raise NemoLiteError(f"{path} holds {name}, which a model of this config does not have.")
        elif shape != (wanted := table[name].shape):
            if name not in growable or shape[0] > wanted[0] or shape[1:] != wanted[1:]:
                raise NemoLiteError(f"{path}: {name} has the shape {shape}, but the config gives {wanted}.")
            resized.append(name)
    return resized


def _check_complete(stored: Headers, table: Table, model: Architecture, source: ModelSource) -> None:
    missing = [name for name in table if name not in stored and name != SCORE and ".lora_" not in name]
    if missing == [model.lm_head] and SCORE in source.tensors:
        raise NemoLiteError(
            f"model.path: {source.name} has a score head in place of the language head that this task trains."
        )
    if missing and not source.is_random:
        count, example = len(missing), missing[0]
        raise NemoLiteError(f"model.path: {source.name} lacks {count} tensor(s), such as {example}.")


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
