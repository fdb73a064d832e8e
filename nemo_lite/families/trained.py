"""A model as one run trains it: with its head and its adapters, by transformers' and PEFT's names."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import INPUTS, OUTPUTS, ROUTER, SCORE, Shapes, Table, TensorRow
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

TokenRows = dict[str, set[int]]  # Token ids, by the name of the embedding or head whose rows they select.
PER_LAYER_EMBEDDING = "embed_tokens_per_layer"  # The small Gemma models have this second table.
LLAMA_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
_LLAMA_NAMES = {
    "w1": {"gate_proj"},
    "w3": {"up_proj"},
    "w2": {"down_proj"},
    "gate_up_proj": {"gate_proj", "up_proj"},
    "input_linear": {"gate_proj", "up_proj"},
    "output_linear": {"down_proj"},
}


class ParameterSize(NamedTuple):
    whole: int
    trained: int


@dataclass(frozen=True)
class TrainedModel:
    architecture: Architecture
    head_size: int | None
    peft: PeftSettings
    freeze: tuple[str, ...] = ()
    token_rows: TokenRows = field(default_factory=dict)  # These are trained even in a frozen tensor.

    @cached_property
    def base(self) -> Table:
        return self.architecture.table(self.head_size)

    @cached_property
    def table(self) -> Table:
        """The model's own tensors, and then the adapters' factors."""
        return self.base | {row.name: row for weight in self.adapted for row in self.factors(weight)}

    @cached_property
    def trained(self) -> Shapes:
        """What a checkpoint holds. An export takes the rest from the base model."""
        left_out = self.base.keys() - self.saved_whole if self.peft.is_lora else self.frozen
        whole = {
            name: row.shape for name, row in self.table.items() if name not in left_out and not row.is_fixed
        }
        if both := whole.keys() & self.new_rows.keys():
            raise NemoLiteError(
                f"model.freeze names {min(both)}, which LoRA saves whole. With new tokens, it cannot be both."
            )
        return whole | {
            key: (len(rows), *self.base[name].shape[1:])
            for name, parts in self.new_rows.items()
            for key, rows in parts.items()
        }

    @cached_property
    def updated(self) -> set[str]:
        """The keys of `trained` that the optimizer updates. The adapter of a frozen weight is frozen too."""
        idle = {each.name for row in self.adapted if row.name in self.frozen for each in self.factors(row)}
        return self.trained.keys() - self.frozen - idle

    @cached_property
    def new_rows(self) -> dict[str, dict[str, range]]:
        """The trained rows of otherwise frozen tensors. Each consecutive range has a key of its own."""
        found = {}
        for name, row in self.base.items():
            ids = {id_ for id_ in self.token_rows.get(name, ()) if id_ < row.shape[0]}
            if ids and (name in self.frozen or (self.peft.is_lora and name not in self.saved_whole)):
                starts, ends = (sorted(id_ for id_ in ids if id_ + step not in ids) for step in (-1, 1))
                runs = [range(start, end + 1) for start, end in zip(starts, ends, strict=True)]
                found[name] = {f"{name}[{rows.start}:{rows.stop}]": rows for rows in runs}
        return found

    @property
    def row_keys(self) -> tuple[str, ...]:
        return tuple(key for keys in self.new_rows.values() for key in keys)

    def with_rows(self, more: TokenRows) -> "TrainedModel":
        rows = {name: self.token_rows.get(name, set()) | ids for name, ids in more.items() if ids}
        return replace(self, token_rows=self.token_rows | rows) if rows else self

    def has_updates(self, name: str) -> bool:
        """Whether any value of the tensor `name` is trained."""
        return name in self.updated or name in self.new_rows

    def updated_values(self, name: str | None = None) -> int:
        """How many values are trained in the tensor `name`, or in all."""
        keys = self.updated if name is None else self.updated & {name, *self.new_rows.get(name, ())}
        return sum(math.prod(self.trained[key]) for key in keys)

    @cached_property
    def frozen(self) -> set[str]:
        """The tensors that `model.freeze` names, as the files or as transformers' modules spell them."""
        model = self.architecture
        aliases = dict(model.loaded_names) if self.freeze else {}
        if model.tied and self.head_size is None:
            aliases[model.embedding] = model.lm_head
        frozen = set()
        for pattern in self.freeze:
            matches = {
                name
                for name in self.base
                if fnmatchcase(name, pattern) or fnmatchcase(aliases.get(name, name), pattern)
            }
            if not matches:
                names = list(self.base)
                raise NemoLiteError(
                    f"model.freeze: {pattern} matches no tensor. A pattern must match a whole name, such as "
                    f"{names[0]} or {names[1]}, and * stands for any text."
                )
            frozen |= matches
        return frozen

    @cached_property
    def adapted(self) -> list[TensorRow]:
        """The weights that get an adapter."""
        if not self.peft.is_lora:
            return []
        known = list(dict.fromkeys(row.target for row in self.base.values() if row.target))
        targets = _resolve_targets(self.peft.targets, known)
        return [row for row in self.base.values() if row.target in targets]

    @cached_property
    def adapters_per_linear(self) -> Counter[str]:
        """By its path within a layer, how many of a linear layer's projections have an adapter."""
        adapted = {(row.parameter.removesuffix(".weight"), row.target) for row in self.adapted}
        return Counter(module for module, _ in adapted)

    def factors(self, weight: TensorRow) -> tuple[TensorRow, TensorRow]:
        """LoRA's A and B. TP splits the factor that has the dimension which it splits in the weight."""
        name, module = weight.name.removesuffix(".weight"), weight.parameter.removesuffix(".weight")
        stack, (outputs, inputs) = weight.shape[:-2], weight.outputs_and_inputs

        def factor(letter: str, shape: tuple[int, int], dimension: int, start: Any) -> TensorRow:
            return replace(
                weight,
                name=f"{name}.lora_{letter}.weight",
                shape=(*stack, *shape),
                parameter=f"{module}.adapter.{letter.lower()}",
                split=dimension if weight.split == weight.dimension(dimension) else None,
                start=start,
                target=None,
                is_transposed=False,
            )

        rank = self.peft.rank
        return factor("A", (rank, inputs), INPUTS, "lora_a"), factor("B", (outputs, rank), OUTPUTS, "zeros")

    def on_stage(self, layout: Layout, stage: int) -> dict[str, list[TensorRow]]:
        """The tensors of each parameter that a pipeline stage holds, by its path in that stage's model."""
        layers, is_last = layout.layers_of(stage, len(self.architecture.layers)), stage == layout.pp - 1
        places = {index: place for place, index in enumerate(layers)}
        held, embedding = {}, self.architecture.embedding
        for (layer, parameter), rows in self._by_parameter.items():
            if layer is None and (stage == 0 if rows[0].name == embedding else is_last):
                held[parameter] = rows
            elif layer is not None and layer in places:
                held[f"decoder.layers.{places[layer]}.{parameter}"] = rows
        if is_last and stage > 0 and "output_layer.weight" not in held:
            # The last stage has a copy of a tied weight.
            held["output_layer.weight"] = [self.table[embedding]]
        return held

    @cached_property
    def _by_parameter(self) -> dict[tuple[int | None, str], list[TensorRow]]:
        """`plan` tries many layouts, and the largest models have 45,000 tensors in 800 parameters."""
        rows = defaultdict(list)
        for row in self.table.values():
            rows[row.layer, row.parameter].append(row)
        return rows

    @cached_property
    def parameter_sizes(self) -> dict[str, ParameterSize]:
        """Each is under the name of its parameter's first tensor."""
        return {
            rows[0].name: ParameterSize(
                sum(row.size for row in rows), sum(self.updated_values(row.name) for row in rows)
            )
            for rows in self._by_parameter.values()
        }

    @cached_property
    def saved_whole(self) -> set[str]:
        """The tensors of `peft.modules_to_save`. A tied weight is one tensor, under either name."""
        tied, modules = self.architecture.tied, self.peft.modules_to_save
        embedding, lm_head = self.architecture.embedding, self.architecture.lm_head
        savable = {"embed_tokens": [embedding], "lm_head": [embedding if tied else lm_head], "score": [SCORE]}
        if per_layer := [name for name in self.base if f"{PER_LAYER_EMBEDDING}." in name]:
            savable[PER_LAYER_EMBEDDING] = per_layer
        if routers := router_tensors(self.base):
            savable[ROUTER] = routers
        if set(modules) - set(savable):
            raise NemoLiteError(f"peft.modules_to_save is {modules}; it takes {', '.join(savable)}.")
        if (unused := "score" if self.head_size is None else "lm_head") in modules:
            raise NemoLiteError(
                f"peft.modules_to_save names {unused}, which this task's model does not have."
            )
        if ROUTER in modules and ROUTER in self.peft.targets:
            raise NemoLiteError("Name the router in peft.targets or in peft.modules_to_save, not in both.")
        return {SCORE, *(name for module in modules for name in savable[module])}


def split_key(key: str) -> tuple[str, slice]:
    """The tensor that a key of `TrainedModel.trained` belongs to, and which of its rows it means."""
    part = re.fullmatch(r"(.*)\[(\d+):(\d+)\]", key)
    return (part[1], slice(int(part[2]), int(part[3]))) if part else (key, slice(None))


def token_tables(model: Architecture) -> list[str]:
    """The tensors that have a row for each token: the embeddings, the head and its bias."""
    return [
        name
        for name in model.table(None)
        if name in (model.embedding, model.lm_head, head_bias(model)) or f"{PER_LAYER_EMBEDDING}." in name
    ]


def head_bias(model: Architecture) -> str:
    """The name that the language head's bias has, in the families that have one."""
    return model.lm_head.removesuffix("weight") + "bias"


def router_tensors(table: Table) -> list[str]:
    """The routers' weights, and what else their modules hold, such as a bias."""
    modules = {name.rpartition(".")[0] for name, row in table.items() if row.target == ROUTER}
    return [
        name for name, row in table.items() if name.rpartition(".")[0] in modules or ".router." in row.name
    ]


def _resolve_targets(asked: list[str], known: list[str]) -> set[str]:
    """`peft.targets` may name a projection as its family does, or as Llama does."""
    projections = set(known) - {ROUTER}
    targets, left = set(), set(asked)
    if "all-linear" in left or left >= LLAMA_PROJECTIONS:  # Llama's seven are the default, and mean all.
        targets, left = projections, left - LLAMA_PROJECTIONS - {"all-linear"}
    for own in known:
        held = _LLAMA_NAMES.get(own, {own})
        if own in asked or held <= set(asked):
            targets, left = targets | {own}, left - held - {own}
        elif own not in targets and not held.isdisjoint(asked):
            raise NemoLiteError(
                f"peft.targets: this model keeps {' and '.join(sorted(held))} in one tensor, {own}, "
                "so name all of them or none."
            )
    if left or not targets:
        raise NemoLiteError(f"peft.targets is {asked}; choose one or more of {', '.join(known)}.")
    return targets
