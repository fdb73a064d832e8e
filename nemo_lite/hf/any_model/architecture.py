"""Describe a model that we have no layers for, by inspecting transformers' module."""

import math
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from nemo_lite.families.architecture import Architecture
from nemo_lite.families.layers import Experts
from nemo_lite.families.table import OUTPUTS, ROUTER, SCORE, Table, TensorRow
from nemo_lite.hf.any_model.skeleton import blocks, build_skeleton, language_head, text_tensors
from nemo_lite.hf.any_model.stored_names import Stored, loading_rules, place, saved_shapes
from nemo_lite.hf.source import ModelSource
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

# These families' fused kernels read `out_proj`'s weight themselves, so PEFT refuses an adapter on it.
_MAMBAS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")
# Older versions of transformers saved these constants with the weights.
_OLD_BUFFERS = r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$"
# These fields of a config do not change what the model computes.
CONFIG_METADATA = ("_name_or_path", "transformers_version", "use_cache")
_NO_MATHS = r"_.*|.*token_id|.*label.*|architectures|dtype|problem_type|transformers_version|use_cache"


@dataclass(frozen=True)
class AnyArchitecture(Architecture):
    """It has no `layers`. A row's `parameter` is a path in transformers' module."""

    config: str = ""  # All fields that may change the outputs, so that two models can be compared.
    rows: tuple[TensorRow, ...] = ()
    head_rows: tuple[str, ...] = ()  # The names of the rows that only the language head has.
    # `Architecture` works these out from its layers. Here they are read from the module.
    embedding: str = ""
    lm_head: str = ""
    experts: Experts | None = None  # It is set only if transformers has a balance loss for them.
    loaded_names: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def derive(cls, source: ModelSource, reason: str) -> "AnyArchitecture":
        model = build_skeleton(source)
        config = model.config.get_text_config(decoder=True)
        head, own = language_head(model), text_tensors(model)
        stored = {name: shape for name, (_, shape) in source.tensors.items()}
        placed = place(model, stored)
        parameters = {path: tensor for path, tensor in own.items() if isinstance(tensor, nn.Parameter)}
        # A parameter that the files lack gets its usual name, under which it is then drawn or reported.
        # A buffer that they lack keeps the values that transformers gives it.
        missing = [path for path, tensor in parameters.items() if tensor not in placed]
        placed = place(model, saved_shapes(model, missing)) | placed
        rows = _rows(model, own, placed, stored)

        embedding = model.get_input_embeddings().weight
        head_path = next(path for path, module in model.named_modules() if module is head) + ".weight"
        body = set() if model.base_model is model else set(model.base_model.parameters())
        outside = {path for path, tensor in parameters.items() if tensor not in body}
        experts, is_tied = _balanced_experts(model, config), head.weight is embedding
        head_name = next(iter(saved_shapes(model, [head_path]))) if is_tied else placed[head.weight][0].name
        return cls(
            model_type=model.config.model_type,
            layers=(),
            hidden_size=head.in_features,
            vocab_size=head.out_features,
            pad_token_id=getattr(config, "pad_token_id", None),
            context_length=source.context_length or sys.maxsize,
            norm_eps=0.0,
            tied=is_tied,
            init_std=getattr(config, "initializer_range", None) or 0.02,
            has_balance_loss=experts is not None,
            carried=_carried(model, own, stored),
            fallback_reason=reason,
            config=str(
                sorted(item for item in config.to_dict().items() if not re.fullmatch(_NO_MATHS, item[0]))
            ),
            rows=tuple(rows.values()),
            head_rows=tuple(row.name for row in rows.values() if row.parameter in outside),
            embedding=placed[embedding][0].name,
            lm_head=head_name,
            experts=experts,
            loaded_names={head_name: head_path} | {name: row.parameter for name, row in rows.items()},
        )

    @property
    def depth(self) -> int:
        return 1 + max((row.layer or 0) for row in self.rows)

    @cached_property
    def layer_tensors(self) -> list[TensorRow]:
        return [row for row in self.rows if row.layer is not None]

    def table(self, head_size: int | None) -> Table:
        if head_size is None:
            return {row.name: row for row in self.rows}
        body = {row.name: row for row in self.rows if row.name not in self.head_rows}
        return body | {SCORE: TensorRow(SCORE, (head_size, self.hidden_size), SCORE)}

    def with_stored_names(self, source: ModelSource) -> Architecture:
        return self  # The table was made from the files' own names.

    def check_layout(self, layout: Layout) -> None:
        """Every layout that gets here is pure DP, because `choose_layers` has refused all others."""


def _rows(
    model: Any, own: dict[str, Tensor], placed: dict[Tensor, list[Stored]], stored: Collection[str]
) -> Table:
    layers = {f"{path}.": index for index, (path, _) in enumerate(blocks(model))}
    rows: Table = {}
    vocabulary = {model.get_input_embeddings().weight, language_head(model).weight}
    for path, tensor in own.items():
        parts = placed.get(tensor, [])
        layer = next((index for prefix, index in layers.items() if path.startswith(prefix)), None)
        held = sum(math.prod(part.shape) for part in parts)
        if held != tensor.numel() and (len(parts) > 1 or (not parts and isinstance(tensor, nn.Parameter))):
            raise NemoLiteError(
                f"model.path: the files hold {held:,} values of {path}, but the config gives it the shape "
                f"{tuple(tensor.shape)}."
            )
        for part in parts:
            is_whole = len(parts) == 1 and part.expert is None and not part.is_swapped
            shape = tuple(tensor.shape) if is_whole else part.shape
            if part.first_row is not None:  # Several parameters share it, and each adds its rows.
                shape = (shape[0] + (rows[part.name].shape[0] if part.name in rows else 0), *shape[1:])
            is_adaptable = layer is not None and part.first_row is None and part.shape == parts[0].shape
            rows[part.name] = TensorRow(
                part.name,
                shape,
                path,
                split=OUTPUTS if tensor in vocabulary else None,  # New tokens extend these rows.
                start=_start(tensor),
                target=_target(model, path, part) if is_adaptable else None,
                layer=layer,
                expert=part.expert if part.expert is not None or not _is_stack(path, tensor) else "all",
                is_fixed=not isinstance(tensor, nn.Parameter),
                is_transposed=_is_transposed(_owner(model, path), tensor) != part.is_swapped,
            )
    return rows


def _owner(model: Any, path: str) -> Any:
    return model.get_submodule(path.rpartition(".")[0])


def _is_transposed(owner: Any, tensor: Tensor) -> bool:
    if tensor.dim() == 3:
        return getattr(owner, "is_transposed", False)
    return tensor.dim() == 2 and type(owner).__name__ == "Conv1D"


def _start(tensor: Tensor) -> Any:
    if tensor.is_meta:
        return "normal"
    return "ones" if (tensor == 1).all() else "normal" if tensor.any() else "zeros"


def _is_stack(path: str, tensor: Tensor) -> bool:
    return tensor.dim() == 3 and "expert" in path


def _target(model: Any, path: str, part: Stored) -> str | None:
    """The name by which LoRA adapts this tensor, if it is the weight of a projection or of a router."""
    owner, (*parents, attribute) = _owner(model, path), path.split(".")
    tensor, name = getattr(owner, attribute), part.name.removesuffix(".weight").rpartition(".")[2]
    if not isinstance(tensor, nn.Parameter):
        return None
    if _is_stack(path, tensor):
        return name
    if attribute != "weight" or tensor.dim() != 2 or min(tensor.shape) == 1:
        return None
    beside_experts = hasattr(model.get_submodule(".".join(parents[:-1])), "experts")
    if "router" in parents or (parents[-1] == "gate" and beside_experts):
        return ROUTER
    if name == "out_proj" and model.config.model_type in _MAMBAS:
        return None
    # PEFT could not apply these adapters. Mamba reads `dt_proj`'s weight without calling it, and a grouped
    # layer is no plain product.
    if name == "dt_proj" or hasattr(owner, "n_groups"):
        return None
    return name if isinstance(owner, nn.Linear) or type(owner).__name__ == "Conv1D" else None


def _carried(model: Any, own: dict[str, Tensor], stored: dict[str, tuple[int, ...]]) -> tuple[str, ...]:
    """The tensors of vision and audio encoders, and those that transformers skips, such as a draft head's."""
    ours, tensors = set(own.values()), model.state_dict(keep_vars=True)
    _, loaded_path = loading_rules(model)
    ignored = re.compile("|".join([*(model._keys_to_ignore_on_load_unexpected or ()), _OLD_BUFFERS]))

    def is_carried(name: str) -> bool:
        path, _ = loaded_path(name)
        return tensors[path] not in ours if path in tensors else any(map(ignored.search, (name, path)))

    return tuple(filter(is_carried, stored))


def _balanced_experts(model: Any, config: Any) -> Experts | None:
    has_loss = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    chosen = getattr(config, "num_experts_per_tok", None)
    return Experts(count, chosen, width=0) if has_loss and count and chosen else None
