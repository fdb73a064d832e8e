"""A stored adapter's tensors, matched to the rows of a model's table."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import ROUTER, SCORE, TensorRow
from nemo_lite.families.trained import LLAMA_PROJECTIONS, TrainedModel, router_tensors
from nemo_lite.hf.adapter import ADAPTER_WEIGHTS, KEY_PREFIX, StoredAdapter
from nemo_lite.support.errors import NemoLiteError

_MERGE_FIRST = "Merge the adapter first with `nemo-lite export`, or leave peft=lora out."


@dataclass(frozen=True)
class _Update:
    """Where the factors of one weight are stored."""

    row: TensorRow
    keys: tuple[str, str]  # The keys of A and of B.
    rank: int
    scale: float
    # PEFT keeps all experts' factors in one A and one B. Then these of B's rows are the weight's, and of
    # each expert's `stacked_rank` ranks, those from `first_rank` on.
    stacked_outputs: slice | None = None
    stacked_rank: int = 0
    first_rank: int = 0


@dataclass(frozen=True)
class AdapterWeights:
    adapter: StoredAdapter
    model: Architecture  # It is in the spelling of the base's files.
    updates: dict[str, _Update]  # The keys are the weights' names without ".weight", as factors' names begin.
    whole: dict[str, str]  # For each tensor that replaces the base's, its stored key.

    @classmethod
    def match(cls, adapter: StoredAdapter, model: Architecture) -> "AdapterWeights":
        """Every stored tensor must find its place."""
        whole = {}
        for name in dict.fromkeys((*model.table(None), model.lm_head, SCORE)):
            if key := adapter.whole_key(name) or adapter.whole_key(model.loaded_names.get(name, name)):
                whole[name] = key
        updates = {each.row.name.removesuffix(".weight"): each for each in _find_updates(adapter, model)}
        used = {key for update in updates.values() for key in update.keys}
        if unplaced := adapter.shapes.keys() - used - set(whole.values()):
            raise adapter.refusal(f"holds {min(unplaced)}, for which this model has no place")
        weights = cls(adapter, model, updates, whole)
        if model.tied and SCORE not in whole and not weights._keeps_tie():
            raise adapter.refusal("trains the tied embed_tokens and lm_head apart, and so unties them")
        return weights

    def _keeps_tie(self) -> bool:
        held = [name for name in (self.model.embedding, self.model.lm_head) if name in self.whole]
        if len(held) == 2:
            return torch.equal(*map(self.read_whole, held))
        return not held or (self.adapter.config.ensure_weight_tying and held == [self.model.embedding])

    def read_whole(self, name: str) -> Tensor:
        return self._stored(self.whole[name])

    def adapts(self, name: str) -> bool:
        return name.removesuffix(".weight") in self.updates

    def merged(self, name: str, weight: Tensor) -> Tensor:
        update = self.updates[name.removesuffix(".weight")]
        a, b = self._factors(update)
        return weight.float().add((b @ a).mT if update.row.is_transposed else b @ a, alpha=update.scale)

    def continued(self, name: str, fresh: Tensor, peft: PeftSettings) -> Tensor:
        """The factor `name` of a run that goes on from this adapter, which gives the same update.

        If the run's rank is higher, the further ranks start as in `fresh`. B makes up for another scale.
        """
        stem, _, letter = name.removesuffix(".weight").rpartition(".lora_")
        if update := self.updates.get(stem):
            a, b = self._factors(update)
            if letter == "A":
                fresh[..., : update.rank, :] = a
            else:
                fresh[..., : update.rank] = b * (update.scale / (peft.alpha / peft.rank))
        return fresh

    @property
    def rank(self) -> int:
        """The highest rank, as PEFT may give each module its own."""
        return max((update.rank for update in self.updates.values()), default=self.adapter.config.r)

    def settings_to_go_on(self, asked: PeftSettings, has_head: bool) -> PeftSettings:
        """An option that is at its usual default takes the adapter's value."""
        config, usual = self.adapter.config, PeftSettings(name="lora")
        rank = self.rank if asked.rank == usual.rank else asked.rank
        alpha = config.scale(config.r) * rank if rank != config.r or config.use_rslora else config.lora_alpha
        targets = list(dict.fromkeys(each.row.target for each in self.updates.values() if each.row.target))
        settings = PeftSettings(
            name="lora",
            rank=rank,
            alpha=alpha if asked.alpha == usual.alpha else asked.alpha,
            targets=targets if set(asked.targets) == LLAMA_PROJECTIONS else asked.targets,
            modules_to_save=list(dict.fromkeys([*asked.modules_to_save, *self._whole_modules(has_head)])),
        )
        self.check_fits(settings)
        return settings

    def check_fits(self, peft: PeftSettings) -> None:
        """Refuse settings whose factors cannot hold this adapter's."""
        name, advice = self.adapter.name, "Or merge the adapter first, with `nemo-lite export`."
        if peft.rank < self.rank:
            raise NemoLiteError(
                f"peft.rank={peft.rank} is below the rank of {name}. Set it to {self.rank} or more. {advice}"
            )
        adapted = {row.name for row in TrainedModel(self.model, None, peft).adapted}
        for row in (each.row for each in self.updates.values() if each.row.name not in adapted):
            if row.target is None:
                raise NemoLiteError(f"{name} adapts {row.name}, which peft=lora cannot. {_MERGE_FIRST}")
            raise NemoLiteError(
                f"{name} adapts {row.name}, and peft.targets does not. Add {row.target} to it. {advice}"
            )

    def _whole_modules(self, has_head: bool) -> list[str]:
        """The `peft.modules_to_save` that go on training what the adapter holds whole."""
        model, table = self.model, self.model.table(None)
        modules: dict[str, str | None] = dict.fromkeys((model.embedding, model.lm_head, SCORE))
        if not self.adapter.notes.trained_token_ids:
            modules |= {model.embedding: "embed_tokens", model.lm_head: None if has_head else "lm_head"}
        modules |= dict.fromkeys(router_tensors(table), ROUTER)
        modules |= {name: None for name, row in table.items() if row.is_fixed}
        if other := self.whole.keys() - modules.keys():
            raise NemoLiteError(
                f"{self.adapter.name} trains {min(other)} whole, which peft=lora cannot. {_MERGE_FIRST}"
            )
        return [module for name in self.whole if (module := modules[name])]

    def _factors(self, update: _Update) -> tuple[Tensor, Tensor]:
        a, b = map(self._stored, update.keys)
        if update.stacked_outputs is not None:
            # A's rows go expert by expert, and B's columns rank by rank.
            ranks = slice(update.first_rank, update.first_rank + update.rank)
            a = a.unflatten(0, (-1, update.stacked_rank))[:, ranks]
            b = b[update.stacked_outputs].unflatten(1, (update.stacked_rank, -1))[:, ranks].permute(2, 0, 1)
            if isinstance(update.row.expert, int):
                a, b = a[update.row.expert], b[update.row.expert]
        return a.float(), b.float()

    def _stored(self, key: str) -> Tensor:
        path = self.adapter.folder / ADAPTER_WEIGHTS
        return _mapped_tensors(path, path.stat().st_ctime_ns)[key]


@functools.lru_cache(2)
def _mapped_tensors(path: Path, _changed_at: int) -> dict[str, Tensor]:
    """An adapter of experts has so many tensors that parsing the header for each would take minutes."""
    return {key.removeprefix(KEY_PREFIX): tensor for key, tensor in load_file(path).items()}


def _find_updates(adapter: StoredAdapter, model: Architecture) -> Iterator[_Update]:
    def find(module: str, outputs: int, inputs: int) -> tuple[tuple[str, str], int] | None:
        """The keys and the rank of a module's factors, if it has any of these sizes."""
        a, b = (adapter.key(f"{module}.lora_{letter}.weight") for letter in "AB")
        if a is None or b is None:
            return None
        rank = adapter.shapes[a][0]
        fits = (adapter.shapes[a], adapter.shapes[b]) == ((rank, inputs), (outputs, rank))
        return ((a, b), rank) if fits else None

    stacks = defaultdict(list)  # The rows that transformers loads into each parameter of experts.
    for row in (row for row in model.table(None).values() if len(row.shape) > 1):
        loaded = model.loaded_names.get(row.name, row.name)
        modules = [name.removesuffix(".weight") for name in (row.name, loaded) if row.expert != "all"]
        if found := next(filter(None, (find(module, *row.outputs_and_inputs) for module in modules)), None):
            keys, rank = found
            yield _Update(row, keys, rank, adapter.config.scale(rank, keys[0].rpartition(".lora_")[0]))
        elif row.expert is not None and row.target:
            stacks[loaded].append(row)

    for parameter, rows in stacks.items():
        # One expert may have several rows in a parameter, such as its gate and its up projection.
        of_one_expert = [row for row in rows if row.expert == rows[0].expert]
        count = rows[0].shape[0] if rows[0].expert == "all" else len(rows) // len(of_one_expert)
        outputs, inputs = rows[0].outputs_and_inputs
        # PEFT wraps the experts' module once for each adapted parameter, so the first one ends up further in.
        for module in (parameter.rpartition(".")[0] + ".base_layer" * depth for depth in range(3)):
            if found := find(module, outputs * len(of_one_expert), inputs):
                keys, rank = found[0], found[1] // count
                scale = adapter.config.scale(rank, parameter)
                own = rank // len(of_one_expert) if adapter.notes.has_joined_ranks else rank
                for number, row in enumerate(rows):
                    part = number % len(of_one_expert)
                    its_outputs = slice(part * outputs, (part + 1) * outputs)
                    yield _Update(row, keys, own, scale, its_outputs, rank, part * own % rank)
