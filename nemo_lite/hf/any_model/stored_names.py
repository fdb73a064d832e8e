"""Where the tensors that the files hold lie in the parameters of transformers' module.

transformers renames tensors as it loads them, and stacks, joins or cuts some. This follows its own rules.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nemo_lite.support.errors import NemoLiteError

# After these conversions the stored tensors lie in the parameter whole, one after another.
_JOINING: tuple[list[str], ...] = (
    [],
    ["MergeModulelist0"],
    ["MergeModulelist0", "Concatenate1"],
    ["Concatenate0"],
)
_CUTTING = (["Chunk0"], ["Split0"])


@dataclass(frozen=True)
class Stored:
    """A stored tensor, as a part of a parameter."""

    name: str
    shape: tuple[int, ...]  # The shape of the part that the parameter holds.
    expert: int | None = None
    first_row: int | None = None  # Where that part begins, if several parameters share the stored tensor.
    is_swapped: bool = False  # Whether transformers swaps its last two dimensions as it loads it.


def loading_rules(model: Any) -> tuple[list[Any], Callable[[str], tuple[str, Any]]]:
    """The model's `WeightConverter`s, and a function from a stored name to its path and matching pattern."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    tensors, rules = model.state_dict(keep_vars=True), get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]

    def loaded_path(name: str) -> tuple[str, Any]:
        path, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, tensors)
        return (name, None) if path not in tensors and name in tensors else (path, pattern)

    return converters, loaded_path


def place(model: Any, shapes: dict[str, tuple[int, ...]]) -> dict[Tensor, list[Stored]]:
    """For each parameter or buffer, its parts in order. Names that the model does not have are left out."""
    tensors, (converters, loaded_path) = model.state_dict(keep_vars=True), loading_rules(model)
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, list[tuple[Any, Stored]]] = defaultdict(list)
    for name, shape in shapes.items():
        path, pattern = loaded_path(name)
        if path not in tensors:
            continue
        steps = [] if pattern is None else _steps(by_pattern[pattern], shape == tensors[path].shape)
        if steps in _CUTTING:
            targets, row = by_pattern[pattern].target_patterns, 0
            for part in (path.replace(targets[0], target) for target in targets):
                found[part].append((0, Stored(name, tuple(tensors[part].shape), first_row=row)))
                row += len(tensors[part])
        elif steps in _JOINING:
            expert = int(re.findall(r"\.(\d+)(?=\.)", name)[-1]) if "MergeModulelist0" in steps else None
            order = expert or 0, by_pattern[pattern].source_patterns.index(pattern) if steps else 0
            found[path].append((order, Stored(name, shape, expert)))
        elif steps == ["Transpose"] and shape == tensors[path].mT.shape:
            found[path].append((0, Stored(name, shape, is_swapped=True)))
        else:
            raise NemoLiteError(
                f"model.path: transformers rearranges {name} as it loads it ({', '.join(steps)}), which is "
                "not supported. Save the model with save_pretrained(save_original_format=False)."
            )
    placed = {}
    for path in (path for path in reversed(tensors) if path in found):  # A tied weight's first name wins.
        placed[tensors[path]] = [part for _, part in sorted(found[path], key=lambda each: each[0])]
    return placed


def _steps(converter: Any, shapes_agree: bool) -> list[str]:
    """With `check_dims`, a transposition happens only where the shapes differ."""
    return [
        f"{type(step).__name__}{getattr(step, 'dim', '')}"
        for step in converter.operations
        if not (shapes_agree and getattr(step, "check_dims", False))
    ]


def saved_shapes(model: Any, paths: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """The tensors that `save_pretrained` would write for these parameters."""
    from transformers.core_model_loading import revert_weight_conversion

    tensors = model.state_dict()
    saved = revert_weight_conversion(model, {path: tensors[path].to("meta") for path in paths})
    return {name: tuple(tensor.shape) for name, tensor in saved.items()}
