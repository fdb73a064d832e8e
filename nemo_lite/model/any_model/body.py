"""Run transformers' model as far as its output layer, so that no logits are made."""

from typing import Any

import torch
from torch import Tensor

from nemo_lite.hf.any_model.skeleton import language_head


class _Reached(Exception):
    """It carries the output layer's input out of the model's forward pass."""


class Body:
    def __init__(self, model: Any, has_score_head: bool) -> None:
        self.model, self._has_score_head = model, has_score_head
        # Dynamic RoPE remembers the longest row that it has met, which would reach the next one.
        self._fresh_ropes = [
            (module, dict(vars(module)), dict(module._buffers))
            for module in model.modules()
            if "dynamic" in str(getattr(module, "rope_type", ""))
        ]

    def __call__(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """[rows, length] -> [rows, length, hidden size]"""
        for module, attributes, buffers in self._fresh_ropes:
            vars(module).update(attributes)
            module._buffers.update(buffers)
        if self._has_score_head:
            return self.model.base_model(input_ids=tokens, use_cache=False, **inputs)[0]

        def stop(_head: Any, hidden: tuple[Tensor]) -> None:
            raise _Reached(hidden[0])

        try:
            with language_head(self.model).register_forward_pre_hook(stop):
                self.model(input_ids=tokens, use_cache=False, **inputs)
        except _Reached as reached:
            return reached.args[0]
        raise RuntimeError("the model never calls its output layer")


def fixed_rope_length(config: Any) -> float:
    """Up to this length, RoPE does not depend on the longest row of the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [float("inf")]
    for each in [rope, *(nested for nested in rope.values() if isinstance(nested, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif "dynamic" in str(each.get("rope_type")):
            limits.append(config.max_position_embeddings)
    return min(limits)
