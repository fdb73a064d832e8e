"""A stored adapter's tensors, matched to the rows of a model's table."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import ROUTER, SCORE, TensorRow
from nemo_lite.families.trained import (
    PER_LAYER_EMBEDDING,
    TokenRows,
    TrainedModel,
    head_bias,
    router_tensors,
    token_tables,
)
from nemo_lite.hf.adapter import TOKEN_ROWS, StoredAdapter, unwrapped
from nemo_lite.hf.merge import Update
from nemo_lite.support.errors import NemoLiteError

# PEFT stores a resized module of `modules_to_save` three times over.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
_MERGE_FIRST = "Merge the adapter first with `nemo-lite export`, or leave peft=lora out."


@dataclass(frozen=True)
class _Update:
    """Where the factors of one weight are stored."""

    row: TensorRow
    keys: tuple[str, str]  # The keys of A and of B.
    rank: int
    scale: float
    # PEFT stacks all experts' factors into one A and one B, with `stacked_rank` ranks for each expert. This
    # weight then owns the rows `stacked_outputs` of B, and `rank` of those ranks from `first_rank` on.
    stacked_outputs: slice | None = None
    stacked_rank: int = 0
    first_rank: int = 0


@dataclass(frozen=True)
class AdapterWeights:
    adapter: StoredAdapter
    model: Architecture  # It has the tensor names of the base's files.
    updates: dict[str, _Update]  # The keys are the weights' names without ".weight", as factors' names begin.
    whole: dict[str, str]  # For each tensor that replaces the base's, its stored key.
    rows: dict[str, str]  # The same for each tensor in which it replaces some tokens' rows.
    # For each adapted weight that no run trains, such as a vision encoder's, the keys of A and of B.
    carried: dict[str, tuple[str, str]]

    @classmethod
    def match(cls, adapter: StoredAdapter, model: Architecture) -> "AdapterWeights":
        """An adapter is refused if any of its tensors matches nothing in the model."""
        whole, rows, carried = {}, {}, {}
        for name in dict.fromkeys((*model.table(None), model.lm_head, SCORE, *model.carried)):
            if key := adapter.whole_key(name) or adapter.whole_key(model.loaded_names.get(name, name)):
                whole[name] = key
        for name in model.embedding, model.lm_head:
            if key := adapter.key(model.loaded_names.get(name, name).removesuffix("weight") + TOKEN_ROWS):
                rows[name] = key
        for name in model.carried:
            a, b = (adapter.key(f"{name.removesuffix('.weight')}.lora_{letter}.weight") for letter in "AB")
            if a and b:
                carried[name] = a, b
        updates = {each.row.name.removesuffix(".weight"): each for each in _find_updates(adapter, model)}
        factors = [
            key for keys in (*(each.keys for each in updates.values()), *carried.values()) for key in keys
        ]
        used = set(map(unwrapped, (*factors, *whole.values(), *rows.values())))
        for key in adapter.shapes:
            if used.isdisjoint((unwrapped(key), unwrapped(_SPARE_COPY.sub(".", key)))):
                raise adapter.refusal(f"holds {key}, for which this model has no place")
        return cls(adapter, model, updates, whole, rows, carried)

    def update_of(self, name: str) -> Update | None:
        if keys := self.carried.get(name):
            a, b = (self.adapter.read(key).flatten(1) for key in keys)  # It may adapt a convolution.
            return Update(b, a, _scale(self.adapter, keys[0], len(a)))
        if stored := self.updates.get(name.removesuffix(".weight")):
            return Update.of(*self._factors(stored), stored.scale, stored.row.is_transposed)
        return None

    def with_trained_rows(self, name: str, table: Tensor) -> Tensor:
        key = self.rows[name]
        return table.float().index_copy(
            0, torch.tensor(self.adapter.token_ids(key)), self.adapter.read(key).float()
        )

    @property
    def token_rows(self) -> TokenRows:
        """The single rows that the adapter trains."""
        found = {name: set(self.adapter.token_ids(key)) for name, key in self.rows.items()}
        return self.adapter.notes.token_rows(self.model) | found

    @property
    def frozen_tensors(self) -> set[str]:
        """Those that the adapter holds whole and does not train, such as an embedding that was resized."""
        return {name for name, key in self.whole.items() if not self.adapter.trains_whole(key)}

    def continued(self, name: str, fresh: Tensor, peft: PeftSettings) -> Tensor:
        """The initial value of the factor `name`, in a run that continues this adapter.

        If the run has a higher rank, the added ranks keep their values from `fresh`. If it has another
        scale, B is rescaled. So the run starts with the same update.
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

    def settings_to_continue(self, asked: PeftSettings, has_head: bool) -> PeftSettings:
        """An option that the user did not give takes the adapter's value."""
        config, modules = self.adapter.config, self._whole_modules(has_head)
        rank = asked.rank if asked.is_given("rank") else self.rank
        alpha = config.scale(config.r) * rank if rank != config.r or config.use_rslora else config.lora_alpha
        targets = list(dict.fromkeys(each.row.target for each in self.updates.values() if each.row.target))
        own = {"rank": rank, "alpha": alpha, "targets": targets or asked.targets, "modules_to_save": modules}
        settings = asked.model_copy(
            update={key: value for key, value in own.items() if not asked.is_given(key)}
        )
        self.check_fits(settings)
        model = TrainedModel(self.model, 1 if has_head else None, settings)
        needed = replace(model, peft=settings.model_copy(update={"modules_to_save": modules})).saved_whole
        if left_out := needed - model.saved_whole:
            raise NemoLiteError(
                f"{self.adapter.name} trains {min(left_out)} whole, and peft.modules_to_save does not. Leave "
                f"that key out, or name all of {', '.join(modules)} in it."
            )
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
        rows = self.token_rows
        modules: dict[str, str | None] = dict.fromkeys(
            (model.lm_head, head_bias(model), SCORE, *model.carried)
        )
        names = {model.embedding: "embed_tokens", model.lm_head: None if has_head else "lm_head"}
        for name in {*token_tables(model), model.lm_head} - {head_bias(model)}:
            has_rows = rows.get(model.embedding if model.tied and name == model.lm_head else name)
            is_trained = not has_rows and name not in self.frozen_tensors
            modules[name] = names.get(name, PER_LAYER_EMBEDDING) if is_trained else None
        modules |= dict.fromkeys(router_tensors(table), ROUTER)
        modules |= {name: None for name, row in table.items() if row.is_fixed}
        if other := self.whole.keys() - modules.keys():
            raise NemoLiteError(
                f"{self.adapter.name} trains {min(other)} whole, which peft=lora cannot. {_MERGE_FIRST}"
            )
        return list(dict.fromkeys(module for name in self.whole if (module := modules[name])))

    def _factors(self, update: _Update) -> tuple[Tensor, Tensor]:
        a, b = map(self.adapter.read, update.keys)
        if update.stacked_outputs is not None:
            # A's rows go expert by expert, and B's columns rank by rank.
            ranks = slice(update.first_rank, update.first_rank + update.rank)
            a = a.unflatten(0, (-1, update.stacked_rank))[:, ranks]
            b = b[update.stacked_outputs].unflatten(1, (update.stacked_rank, -1))[:, ranks].permute(2, 0, 1)
            if isinstance(update.row.expert, int):
                a, b = a[update.row.expert], b[update.row.expert]
        return a.float(), b.float()


def _scale(adapter: StoredAdapter, key: str, rank: int) -> float:
    return adapter.config.scale(rank, key.rpartition(".lora_")[0])


def _find_updates(adapter: StoredAdapter, model: Architecture) -> Iterator[_Update]:
    def find(
        module: str, outputs: int, inputs: int, factor: str = "lora_{}.weight"
    ) -> tuple[tuple[str, str], int] | None:
        """The keys and the rank of a module's factors, if it has any of these sizes."""
        a, b = (adapter.key(f"{module}.{factor.format(letter)}") for letter in "AB")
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
            yield _Update(row, keys, rank, _scale(adapter, keys[0], rank))
        elif row.name == model.embedding and not model.tied:
            if found := find(modules[-1], model.hidden_size, model.vocab_size, "lora_embedding_{}"):
                keys, rank = found  # The tokens are this layer's inputs.
                yield _Update(replace(row, is_transposed=True), keys, rank, _scale(adapter, keys[0], rank))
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
