"""transformers writes a gated MLP's activation as several operations. Our one kernel keeps less."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_lite.backends import torch_layers
from nemo_lite.families.layers import GEGLU, SWIGLU, Activation

# The linear layers by their usual names, each with a simple function that stands in for it in the test.
_APART = {"gate_proj": lambda x: x + 0.1, "up_proj": lambda x: x.flip(-1), "down_proj": lambda x: 2 * x + 1}
_JOINED = {"gate_up_proj": lambda x: x + 0.1, "down_proj": _APART["down_proj"]}


def fuse_mlps(model: Any, backend: Any) -> None:
    """Families differ under the same names, so an MLP is replaced only if it is seen to compute the same."""
    for module in model.modules():
        children = {name for name, _ in module.named_children()}
        for stand_ins in _APART, _JOINED:
            if stand_ins.keys() <= children and (activation := _activation_of(module, stand_ins)):
                module.forward = partial(_gated, module, backend, activation)


def _gated(module: Any, backend: Any, activation: Activation, *by_place: Tensor, **by_name: Tensor) -> Tensor:
    (hidden,) = *by_place, *by_name.values()
    if hasattr(module, "gate_up_proj"):
        return module.down_proj(backend.glu(module.gate_up_proj(hidden), activation))
    return module.down_proj(
        backend.glu_of_parts(module.gate_proj(hidden), module.up_proj(hidden), activation)
    )


def _activation_of(module: Any, stand_ins: dict[str, Any]) -> Activation | None:
    has_other_weights = any(name.partition(".")[0] not in stand_ins for name, _ in module.named_parameters())
    if has_other_weights or len(inspect.signature(module.forward).parameters) != 1:
        return None
    twin = copy.copy(module)
    vars(twin).update(stand_ins)  # An attribute hides the child of the same name.
    # The large rows show a clamp.
    hidden = torch.linspace(-4, 5, 16, dtype=torch.float64) * torch.logspace(0, 6, 7)[None, :, None]
    try:
        theirs = twin.forward(hidden)
        agrees = partial(torch.allclose, theirs, rtol=1e-6, atol=1e-9)
        return next(
            (each for each in (SWIGLU, GEGLU) if agrees(_gated(twin, torch_layers, each, hidden))), None
        )
    except Exception:  # It relies on its real sizes, or returns something else.
        return None
