"""Our attention kernels inside transformers' layers, so that rows can be packed and prompts shared."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor

from nemo_lite.backends.base import AttentionChoice, Backend
from nemo_lite.backends.torch_attention import PlainAttention
from nemo_lite.batching.micro_batch import AttentionSpans
from nemo_lite.families.layers import Attention, Rope, Scores

# These name attention functions. transformers builds no mask for the first, and for the second it calls
# `_describe_mask`.
PACKED, PROBING = "nemo_lite_packed", "nemo_lite_probing"
_SINKS = "s_aux"
_KNOWN_TENSORS = ("position_ids", "cache_position", _SINKS)


class CannotPack(Exception):
    """Its text says why, and follows the word "because"."""


@dataclass(frozen=True)
class _Mask:
    """All that we keep of the mask that transformers would build for a layer."""

    window: int | None

    def __getitem__(self, _rows: Any) -> "_Mask":
        """Some models cut the mask to the queries that they keep, which in training are all."""
        return self


class PackedAttention:
    """Each attention module's kernels are chosen in the probe, from what the module asks for."""

    spans: AttentionSpans  # Those of the one micro-batch in flight.

    def __init__(self, model: Any, backend: Backend, cp_group: Any) -> None:
        self._backend, self._groups = backend, SimpleNamespace(cp=cp_group)
        self._kernels: dict[int, AttentionChoice] = {}
        for module in model.modules():
            module.packed_attention = self

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(each.label for each in self._kernels.values()))

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """[1, heads, T, d] in, [1, T, heads, d] out."""
        spans, width = self.spans, value.shape[-1]
        # Indexing the first dimension would cost a copy in the backward pass, and squeezing it does not.
        query, key, value = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
        if spans.key_index is not None:  # A shared prompt's keys and values serve each of its answers.
            key, value = key[spans.key_index], value[spans.key_index]
        if width < query.shape[-1]:  # MLA's values are narrower than its keys, and the kernels need one size.
            value = F.pad(value, (0, query.shape[-1] - width))
        kernel = self._kernels[id(module)].choose(spans)
        inputs = query.contiguous(), key.contiguous(), value.contiguous(), spans
        mixed = kernel(*inputs) if sinks is None else kernel(*inputs, sinks.to(value.dtype))
        mixed = mixed.reshape(1, *query.shape)
        return mixed if width == query.shape[-1] else mixed[..., :width].contiguous()

    def learn(self, module: Any, query: Tensor, key: Tensor, mask: Any, options: dict[str, Any]) -> None:
        if not isinstance(mask, _Mask):
            raise CannotPack("its attention makes a mask of its own")
        for name, option in options.items():
            is_trait = isinstance(option, Tensor) and name not in _KNOWN_TENSORS
            if is_trait or (name == "softcap" and option):
                raise CannotPack(f"its attention takes `{name}`, which our kernels do not")
        size, has_sinks = query.shape[-1], options.get(_SINKS) is not None
        scores = Scores(scale=options.get("scaling"), window=mask.window, has_sinks=has_sinks)
        attention = Attention(query.shape[1], key.shape[1], size, Rope(()), scores)
        # FlashAttention takes only heads whose size is a multiple of eight.
        kinds_for = (lambda _: [PlainAttention]) if size % 8 else self._backend.kernels_for
        self._kernels[id(module)] = AttentionChoice(attention, kinds_for, None, self._groups)


def use_attention(model: Any, name: str) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config._attn_implementation = name


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    return module.packed_attention.attend(module, query, key, value, options.get(_SINKS)), None


def _attend_in_probe(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> Any:
    """It joins no two tokens. The query and the key go into the result, as they carry the position."""
    module.packed_attention.learn(module, query, key, attention_mask, options)
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    turned = (query + key)[..., : value.shape[-1]] + (query + key)[..., -value.shape[-1] :]
    size = value.float().norm(dim=-1, keepdim=True) / turned.float().norm(dim=-1, keepdim=True).clamp(1e-6)
    return (value + size * turned).to(value.dtype).transpose(1, 2).contiguous(), None


def _describe_mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Any:
    """transformers sets `use_vmap` where a model adds a rule of its own to the causal mask."""
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    return None if use_vmap or is_chunked else _Mask(local_size)


transformers.AttentionInterface.register(PACKED, _attend)
transformers.AttentionInterface.register(PROBING, _attend_in_probe)
transformers.AttentionMaskInterface.register(PROBING, _describe_mask)
