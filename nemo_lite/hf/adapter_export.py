"""Write a run's LoRA factors as a folder that PEFT loads."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_lite.families.table import ROUTER, SCORE, TensorRow
from nemo_lite.families.trained import TrainedModel, head_bias, router_tensors
from nemo_lite.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX, NEEDED_FILES, unwrapped
from nemo_lite.hf.adapter_notes import ADAPTER_NOTES, AdapterNotes, TrainingNotes
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.export_folder import save_tensors
from nemo_lite.hf.export_plan import ExportPlan
from nemo_lite.hf.reference import REFERENCE_FILE
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.support import files


def write_adapter(
    folder: Path, plan: ExportPlan, model: TrainedModel, trained: dict[str, Tensor], base: InitialWeights
) -> None:
    tensors, targets, has_joined_ranks = _as_peft(model, trained, base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if plan.head_size is None else "SEQ_CLS",
        "base_model_name_or_path": None if plan.base.random_init else plan.base.path,
        "revision": plan.base.revision,
        "r": plan.peft.rank,
        "lora_alpha": plan.peft.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        **targets,
    }
    # The tokenizer's files hold a head's pad token, new tokens and a new chat template.
    side_files = {name: content for name, content in plan.files.items() if name != "config.json"}
    files.write_files(folder, side_files)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    notes = AdapterNotes(
        config=json.loads(plan.files["config.json"]),
        quantize=plan.base.quantize,
        base_fingerprint=plan.base_fingerprint,
        inherits_values=plan.earlier_adapter is not None,
        has_joined_ranks=has_joined_ranks,
        **plan.model_dump(include=set(TrainingNotes.model_fields)),
    )
    (folder / ADAPTER_NOTES).write_text(notes.model_dump_json(indent=2))
    prefixed = {KEY_PREFIX + name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    needed = [ADAPTER_NOTES, *sorted(side_files.keys() - {REFERENCE_FILE})]
    save_tensors(prefixed, folder / ADAPTER_WEIGHTS, {NEEDED_FILES: "\n".join(needed)})


def _as_peft(
    model: TrainedModel, trained: dict[str, Tensor], base: InitialWeights
) -> tuple[dict[str, Tensor], dict[str, Any], bool]:
    """The adapter's tensors, the entries of its config that name them, and `AdapterNotes.has_joined_ranks`.

    vLLM wants each expert's factors under the name that the base's files give that expert. They keep that
    name if PEFT can convert it, and are otherwise stacked as transformers' module stacks the experts.
    """
    model, loaded_names = _with_all_of_an_expert(model), model.architecture.loaded_names
    keeps_single_experts = _peft_converts_single_experts(model.architecture.model_type)
    held = defaultdict(list)  # The adapted rows of each module or parameter that PEFT is to find.
    for row in model.adapted:
        is_kept = isinstance(row.expert, int) and keeps_single_experts
        held[row.name if is_kept else loaded_names.get(row.name, row.name)].append(row)
    has_stacks = any(
        row.expert == "all" or (row.expert is not None and not keeps_single_experts)
        for row in model.base.values()
    )

    def factors(row: TensorRow) -> list[Tensor]:
        return [trained[one.name] if one.name in trained else base.draw(one) for one in model.factors(row)]

    tensors: dict[str, Tensor] = {}
    modules, parameters = [], []
    wrappers: Counter[str] = Counter()
    projections: dict[str, int] = {}  # For each parameter that fuses several projections, their number.
    for name, rows in reversed(held.items()):
        row, module = rows[0], name.removesuffix(".weight")
        is_stack = row.expert is not None and has_stacks
        if is_stack and row.expert != "all":
            count = sum(each.expert == row.expert for each in rows)
            a, b = _stacked(list(map(factors, rows)), count)
            projections |= {re.escape(_within_layer(name)): count} if count > 1 else {}
        else:
            a, b = factors(row)
        if is_stack:
            # PEFT wraps the experts' module once for each adapted parameter, the last one outermost.
            experts = name.rpartition(".")[0]
            module = experts + ".base_layer" * wrappers[experts]
            wrappers[experts] += 1
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        if is_stack or row.target == ROUTER:
            parameters.append(_within_layer(name))
        else:
            # Beside stacked experts, PEFT would take a bare "up_proj" to mean them too, at twice the rank.
            modules.append(_within_layer(module) if has_stacks else _target_name(module))
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}

    whole = {loaded_names.get(name, name): each for name, each in _saved_whole(model, trained, base).items()}
    holders = dict.fromkeys(_within_layer(name.rpartition(".")[0]) for name in whole)
    saved = [each for each in holders if each.rpartition(".")[0] not in holders]  # PEFT cannot nest them.
    ranks = {name: count * model.peft.rank for name, count in projections.items()}
    alphas = {name: count * model.peft.alpha for name, count in projections.items()}
    kept = []  # The modules that an earlier adapter adapted and no run trains, such as a vision encoder's.
    if earlier := base.adapter:
        whole = _inherited(model, earlier, base) | whole
        for keys in earlier.carried.values():
            tensors |= {key: earlier.adapter.read(key) for key in keys}
            module, rank = keys[0].removesuffix(".lora_A.weight"), len(tensors[keys[0]])
            kept.append(module)
            ranks[re.escape(module)] = rank
            alphas[re.escape(module)] = earlier.adapter.config.scale(rank, module) * rank
    optional = {
        "target_parameters": list(dict.fromkeys(reversed(parameters))),
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "exclude_modules": _excluded_modules(model, base.carried, kept),
        # PEFT refuses this flag beside `target_parameters`, and sets it for a Conv1D itself if it must.
        "fan_in_fan_out": not parameters and any(row.is_transposed for row in model.adapted),
    }
    config: dict[str, Any] = {
        "target_modules": [*dict.fromkeys(reversed(modules)), *kept],
        "modules_to_save": saved or None,
    }
    config |= {key: value for key, value in optional.items() if value}
    if model.head_size is None and (kind := _multimodal_class(model.architecture.model_type)):
        # Without a task type, AutoPeftModelForCausalLM builds the class that is named here.
        config |= {
            "task_type": None,
            "auto_mapping": {"base_model_class": kind, "parent_library": "transformers"},
        }
    return tensors | whole, config, bool(projections)


def _multimodal_class(model_type: str) -> str | None:
    """The class with the vision encoder, if AutoModelForCausalLM gives another, as it does for Qwen3.5."""
    from transformers.models.auto import modeling_auto as auto

    name = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    return None if name == auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type) else name


def _peft_converts_single_experts(model_type: str) -> bool:
    """PEFT decides by this table. In other families it drops per-expert factors, with only a warning."""
    from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN

    return _MODEL_TO_CONVERSION_PATTERN.get(model_type, model_type) in ("mixtral", "qwen2_moe")


def _stacked(factors: list[list[Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """A and B as [experts, ...]. Each of an expert's `count` projections keeps ranks of its own."""
    experts = [list(zip(*each, strict=True)) for each in batched(factors, count)]
    all_a = torch.stack([torch.cat(a) for a, _ in experts])
    return all_a, torch.stack([torch.block_diag(*b) for _, b in experts])


def _saved_whole(model: TrainedModel, trained: dict[str, Tensor], base: InitialWeights) -> dict[str, Tensor]:
    """The tensors of PEFT's `modules_to_save`."""
    names = model.architecture
    whole = {name: tensor for name, tensor in trained.items() if name in model.base}
    if names.tied and names.embedding in whole and SCORE not in whole:
        whole[names.lm_head] = whole[names.embedding].clone()  # PEFT keeps a copy for each module.
    # PEFT wants all of a saved module's state, its bias and its buffers too.
    rest = router_tensors(model.base) if ROUTER in model.peft.modules_to_save else []
    rest += [head_bias(names)] if names.lm_head in whole else []
    return whole | {name: base.read(name) for name in rest if name in model.base and name not in whole}


def _inherited(model: TrainedModel, earlier: AdapterWeights, base: InitialWeights) -> dict[str, Tensor]:
    """The tensors that an earlier adapter changed. Outside `modules_to_save`, PEFT loads them as frozen."""
    names = {
        name: model.architecture.loaded_names.get(name, name)
        for name in (*earlier.whole, *earlier.rows)
        if name in model.base
    }
    names |= {name: key for name, key in earlier.whole.items() if name in base.carried}
    return {key: base.read(name) for name, key in names.items()}


def _with_all_of_an_expert(model: TrainedModel) -> TrainedModel:
    """PEFT converts per-expert factors only if every projection has them. So the others get B = 0."""
    projections = {row.target for row in model.base.values() if isinstance(row.expert, int) and row.target}
    adapted = {row.target for row in model.adapted if isinstance(row.expert, int)}
    missing = sorted(projections - adapted) if adapted else []
    peft = model.peft.model_copy(update={"targets": [*model.peft.targets, *missing]})
    return replace(model, peft=peft) if missing else model


def _excluded_modules(model: TrainedModel, carried: Iterable[str], kept: list[str]) -> str | None:
    """A pattern for the model's other parts, such as a vision encoder, that use the targets' names too."""

    def part_of(name: str) -> str:
        return unwrapped(name).partition(".")[0]

    but_for_kept = f"(?!({'|'.join(map(re.escape, kept))})$)" if kept else ""
    names = (model.architecture.loaded_names.get(row.name, row.name) for row in model.adapted)
    if model.architecture.carried and all("model.language_model." in name for name in names):
        # This excludes all of a text-only class too. PEFT would find no factors for it, and only warn.
        return rf"{but_for_kept}(?!.*language_model\.).*"
    targets = {row.target for row in model.adapted}
    parts = {part_of(name) for name in (*carried, *model.base) if not targets.isdisjoint(name.split("."))}
    parts -= {part_of(row.name) for row in model.adapted}
    return rf"{but_for_kept}(.*\.)?({'|'.join(sorted(parts))})\..*" if parts else None


def _within_layer(name: str) -> str:
    """PEFT matches the end of a name, so this form names a module in every layer."""
    in_layer = re.search(r"\.\d+\.(.*)", name)
    return in_layer[1] if in_layer else name.rpartition(".")[2]


def _target_name(module: str) -> str:
    """The path's last part. If that is a number, as in a `Sequential`, it would also match a layer."""
    parent, leaf = ["", *module.split(".")][-2:]
    return f"{parent}.{leaf}" if leaf.isdigit() else leaf
