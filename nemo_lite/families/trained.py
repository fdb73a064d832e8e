"""A model as one run trains it: with its head and its adapters, by transformers' and PEFT's names."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import EMBEDDING, INPUTS, LM_HEAD, OUTPUTS, SCORE, Shapes, Table, TensorRow
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

_SAVABLE = {"embed_tokens": EMBEDDING, "lm_head": LM_HEAD, "score": SCORE}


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
        return {name: row.shape for name, row in self.table.items() if name not in frozen}

    @cached_property
    def adapted(self) -> list[TensorRow]:
        """The weights that get an adapter."""
        if not self.peft.is_lora:
            return []
        known = list(dict.fromkeys(row.target for row in self.base.values() if row.target))
        targets = known if self.peft.targets == ["all-linear"] else self.peft.targets
        if not targets or set(targets) - set(known):
            raise NemoLiteError(f"peft.targets is {targets}; choose one or more of {', '.join(known)}.")
        return [row for row in self.base.values() if row.target in targets]

    def factors(self, weight: TensorRow) -> tuple[TensorRow, TensorRow]:
        """LoRA's A and B. TP splits the factor that has the dimension which it splits in the weight."""
        name, module = weight.name.removesuffix(".weight"), weight.parameter.removesuffix(".weight")
        outputs, inputs = weight.shape

        def factor(letter: str, shape: tuple[int, int], dimension: int) -> TensorRow:
            split = dimension if weight.split == dimension else None
            path = f"{module}.adapter.{letter.lower()}"
            return TensorRow(f"{name}.lora_{letter}.weight", shape, path, split, layer=weight.layer)

        a, b = factor("A", (self.peft.rank, inputs), INPUTS), factor("B", (outputs, self.peft.rank), OUTPUTS)
        return replace(a, start="lora_a"), replace(b, start="zeros")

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
        modules, unused = self.peft.modules_to_save, "score" if self.head_size is None else "lm_head"
        if set(modules) - set(_SAVABLE):
            raise NemoLiteError(f"peft.modules_to_save is {modules}; it takes {', '.join(_SAVABLE)}.")
        if unused in modules:
            raise NemoLiteError(
                f"peft.modules_to_save names {unused}, which this task's model does not have."
            )
        names = {SCORE, *(_SAVABLE[module] for module in modules)}
        return {EMBEDDING if name == LM_HEAD and self.architecture.tied else name for name in names}
