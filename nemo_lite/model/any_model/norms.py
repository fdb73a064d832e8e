"""transformers writes RMSNorm as six operations in fp32. torch has one kernel for it, which keeps less."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fuse_norms(model: Any) -> None:
    """Families differ under the one name, so a norm is replaced only if it is seen to compute the same."""
    for module in model.modules():
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if type(module).__name__.endswith("RMSNorm") and eps and _is_plain(module, eps):
            module.forward = partial(_rms_norm, module, eps)


def _rms_norm(module: Any, eps: float, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != module.weight.dtype:  # The model chooses the result's type.
        return type(module).forward(module, hidden_states)
    return F.rms_norm(hidden_states, module.weight.shape, module.weight, eps)


def _is_plain(module: Any, eps: float) -> bool:
    has_only_a_gain = list(module._parameters) == ["weight"] and getattr(module.weight, "ndim", 0) == 1
    if not has_only_a_gain or len(inspect.signature(module.forward).parameters) != 1:
        return False
    generator, twin = torch.Generator().manual_seed(0), copy.copy(module)
    twin._parameters = {"weight": torch.randn(module.weight.shape, generator=generator)}
    # The second row is so small that it shows where `eps` goes.
    hidden = torch.randn(1, 2, len(module.weight), generator=generator) * torch.tensor([[1.0], [eps**0.5]])
    return torch.allclose(twin.forward(hidden), _rms_norm(twin, eps, hidden), rtol=1e-5, atol=1e-7)
