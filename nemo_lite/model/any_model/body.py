"""Run transformers' model as far as its output layer, so that no logits are made."""

from typing import Any

from torch import Tensor

from nemo_lite.hf.any_model.ropes import DynamicRopes
from nemo_lite.hf.any_model.skeleton import language_head


class _Reached(Exception):
    """It carries the output layer's input out of the model's forward pass."""


class Body:
    def __init__(self, model: Any, has_score_head: bool) -> None:
        self.model, self._has_score_head, self.ropes = model, has_score_head, DynamicRopes(model)

    def __call__(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """[rows, length] -> [rows, length, hidden size]"""
        self.ropes.forget()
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
