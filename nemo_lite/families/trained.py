"""A model as one run trains it: with its head and its adapters, by transformers' and PEFT's names."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import (
    EMBEDDING,
    INPUTS,
    OUTPUTS,
    ROUTER,
    SCORE,
    Shapes,
    Table,
    TensorRow,
)
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

_LLAMA_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
_AS_LLAMA_NAMES_THEM = {
    "w1": {"gate_proj"},
    "w3": {"up_proj"},
    "w2": {"down_proj"},
    "gate_up_proj": {"gate_proj", "up_proj"},
    "input_linear": {"gate_proj", "up_proj"},
    "output_linear": {"down_proj"},
}


@dataclass(frozen=True)
class TrainedModel:
    architecture: Architecture
    head_size: int | None
    peft: PeftSettings

    @cached_property
    def base(self) -> Table:
        return self.architecture.table(self.head_size)

    @cached_property
    def table(self) -> Table:
        """The model's own tensors, and then the adapters' factors."""
        return self.base | {row.name: row for weight in self.adapted for row in self.factors(weight)}

    @cached_property
    def trained(self) -> Shapes:
        frozen = self.base.keys() - self._saved_whole() if self.peft.is_lora else set()
        return {
            name: row.shape for name, row in self.table.items() if name not in frozen and not row.is_fixed
        }

    @cached_property
    def adapted(self) -> list[TensorRow]:
        """The weights that get an adapter."""
        if not self.peft.is_lora:
            return []
        known = list(dict.fromkeys(row.target for row in self.base.values() if row.target))
        targets = _resolve_targets(self.peft.targets, known)
        return [row for row in self.base.values() if row.target in targets]

    def factors(self, weight: TensorRow) -> tuple[TensorRow, TensorRow]:
        """LoRA's A and B. TP splits the factor that has the dimension which it splits in the weight."""
        name, module = weight.name.removesuffix(".weight"), weight.parameter.removesuffix(".weight")
        *stack, outputs, inputs = weight.shape
        if weight.is_transposed:
            outputs, inputs = inputs, outputs

        def factor(letter: str, shape: tuple[int, int], dimension: int, start: Any) -> TensorRow:
            return replace(
                weight,
                name=f"{name}.lora_{letter}.weight",
                shape=(*stack, *shape),
                parameter=f"{module}.adapter.{letter.lower()}",
                split=dimension if weight.split == dimension else None,
                start=start,
                target=None,
                is_transposed=False,
            )

        rank = self.peft.rank
        return factor("A", (rank, inputs), INPUTS, "lora_a"), factor("B", (outputs, rank), OUTPUTS, "zeros")

    def on_stage(self, layout: Layout, stage: int) -> dict[str, list[TensorRow]]:
        """The tensors of each parameter that a pipeline stage holds, by its path in that stage's model."""
        layers, is_last = layout.layers_of(stage, len(self.architecture.layers)), stage == layout.pp - 1
        held = defaultdict(list)
        for row in self.table.values():
            if row.layer is None and (stage == 0 if row.name == EMBEDDING else is_last):
                held[row.parameter].append(row)
            elif row.layer is not None and row.layer in layers:
                held[f"decoder.layers.{row.layer - layers.start}.{row.parameter}"].append(row)
        if is_last and stage > 0 and "output_layer.weight" not in held:
            held["output_layer.weight"] = [
                self.table[EMBEDDING]
            ]  # The last stage has a copy of a tied weight.
        return dict(held)

    def _saved_whole(self) -> set[str]:
        """What LoRA trains beside the adapters. A tied weight is one tensor, under either name."""
        tied, modules = self.architecture.tied, self.peft.modules_to_save
        embedding, lm_head = self.architecture.embedding, self.architecture.lm_head
        savable = {"embed_tokens": [embedding], "lm_head": [embedding if tied else lm_head], "score": [SCORE]}
        if routers := [row.name for row in self.base.values() if row.target == ROUTER]:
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


def _resolve_targets(asked: list[str], known: list[str]) -> set[str]:
    """A projection answers to its family's name for it, and to Llama's."""
    projections = set(known) - {ROUTER}
    targets, left = set(), set(asked)
    if "all-linear" in left or left >= _LLAMA_PROJECTIONS:  # Llama's seven are the default, and mean all.
        targets, left = projections, left - _LLAMA_PROJECTIONS - {"all-linear"}
    for own in known:
        held = _AS_LLAMA_NAMES_THEM.get(own, {own})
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
