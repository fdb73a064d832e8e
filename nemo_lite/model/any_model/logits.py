"""What a model does to its logits after its output layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_lite.hf.any_model.skeleton import language_head
from nemo_lite.support.errors import NemoLiteError

_SMALL, _LARGE = 2.0**-20, 2.0**40  # A cap leaves the first as it is, and turns the second into the cap.


@dataclass(frozen=True)
class LogitRule:
    """logits = cap · tanh(scale · outputs / cap), where `outputs` are those of the output layer."""

    scale: float
    cap: float | None

    @classmethod
    def measure(cls, model: Any, device: torch.device) -> "LogitRule":
        """Families name these numbers as they like, so the model is shown known outputs instead."""
        head = language_head(model)
        outputs = torch.linspace(-60, 60, head.out_features, device=device).repeat(1, 3, 1)
        outputs[0, 0], outputs[0, 1] = _SMALL, _LARGE
        tokens = torch.full((1, 3), head.out_features // 4, device=device)
        with torch.no_grad(), head.register_forward_hook(lambda *_: outputs.clone()):
            logits = model(input_ids=tokens, use_cache=False).logits.float()
        scale, largest = logits[0, 0, 0].item() / _SMALL, logits[0, 1, 0].item()
        rule = cls(scale, largest if largest < scale * _LARGE / 2 else None)
        is_so = logits.shape == outputs.shape and torch.allclose(logits, rule(outputs), rtol=1e-4, atol=0)
        # We scale the layer's input, which would leave its bias out.
        if not is_so or (head.bias is not None and scale != 1):
            raise NemoLiteError(
                f"model.path: {type(model).__name__} does more to its logits than scale and cap them, which "
                "is not supported."
            )
        return rule

    def __call__(self, outputs: Tensor) -> Tensor:
        logits = outputs.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)
