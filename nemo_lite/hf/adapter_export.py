"""A run's LoRA factors, as the tensors and the config that PEFT loads."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from nemo_lite.families.table import ROUTER, SCORE, TensorRow
from nemo_lite.families.trained import TrainedModel, router_tensors
from nemo_lite.hf.adapter import unwrapped
from nemo_lite.hf.weights import InitialWeights


def as_peft(
    model: TrainedModel, trained: dict[str, Tensor], base: InitialWeights
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Experts that the base stores one by one keep their names, which PEFT converts and vLLM wants."""
    model, loaded_names = _with_all_of_an_expert(model), model.architecture.loaded_names
    has_stacks = any(row.expert == "all" for row in model.base.values())
    tensors: dict[str, Tensor] = {}
    modules, parameters = [], []
    wrappers: Counter[str] = Counter()
    for row in reversed(model.adapted):
        a, b = (
            trained[each.name] if each.name in trained else _fresh(each, base) for each in model.factors(row)
        )
        name = row.name if isinstance(row.expert, int) else loaded_names.get(row.name, row.name)
        module = name.removesuffix(".weight")
        if row.expert == "all":
            # PEFT wraps the experts' module once for each adapted parameter, the last one outermost.
            experts = name.rpartition(".")[0]
            module = experts + ".base_layer" * wrappers[experts]
            wrappers[experts] += 1
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        if row.expert == "all" or row.target == ROUTER:
            parameters.append(_within_layer(name))
        else:
            # Beside stacked experts, PEFT would take a bare "up_proj" to mean them too, at twice the rank.
            modules.append(_within_layer(module) if has_stacks else str(row.target))
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}

    whole = {loaded_names.get(name, name): tensor for name, tensor in _whole(model, trained, base).items()}
    holders = dict.fromkeys(_within_layer(name.rpartition(".")[0]) for name in whole)
    saved = [each for each in holders if each.rpartition(".")[0] not in holders]  # PEFT cannot nest them.
    optional = {
        "target_parameters": list(dict.fromkeys(reversed(parameters))),
        "exclude_modules": _look_alikes(model, base.carried),
        "fan_in_fan_out": any(row.is_transposed and row.expert is None for row in model.adapted),
    }
    config = {
        "target_modules": list(dict.fromkeys(reversed(modules))),
        "modules_to_save": saved or None,
    }
    return tensors | whole, config | {key: value for key, value in optional.items() if value}


def _whole(model: TrainedModel, trained: dict[str, Tensor], base: InitialWeights) -> dict[str, Tensor]:
    names = model.architecture
    whole = {name: tensor for name, tensor in trained.items() if name in model.base}
    if names.tied and names.embedding in whole and SCORE not in whole:
        whole[names.lm_head] = whole[names.embedding].clone()  # PEFT keeps a copy for each module.
    if ROUTER in model.peft.modules_to_save:  # PEFT wants all of a saved module's state, its buffers too.
        whole |= {name: base.read(name) for name in router_tensors(model.base) if name not in whole}
    return whole


def _with_all_of_an_expert(model: TrainedModel) -> TrainedModel:
    """PEFT converts single experts' factors only if all projections have some. The rest get B = 0."""
    projections = {row.target for row in model.base.values() if isinstance(row.expert, int) and row.target}
    adapted = {row.target for row in model.adapted if isinstance(row.expert, int)}
    missing = sorted(projections - adapted) if adapted else []
    peft = model.peft.model_copy(update={"targets": [*model.peft.targets, *missing]})
    return replace(model, peft=peft) if missing else model


def _fresh(factor: TensorRow, base: InitialWeights) -> Tensor:
    return replace(base, table={factor.name: factor}).read(factor.name)


def _look_alikes(model: TrainedModel, carried: Iterable[str]) -> str | None:
    """A pattern for the other parts of the model, such as a vision tower, that use the targets' names too."""

    def part_of(name: str) -> str:
        return unwrapped(name).partition(".")[0]

    targets = {row.target for row in model.adapted}
    parts = {part_of(name) for name in (*carried, *model.base) if not targets.isdisjoint(name.split("."))}
    parts -= {part_of(row.name) for row in model.adapted}
    return rf"(.*\.)?({'|'.join(sorted(parts))})\..*" if parts else None


def _within_layer(name: str) -> str:
    """PEFT matches the end of a name, so this form names a module in every layer."""
    in_layer = re.search(r"\.\d+\.(.*)", name)
    return in_layer[1] if in_layer else name.rpartition(".")[2]
