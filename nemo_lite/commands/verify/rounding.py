"""Make transformers round as a run in bf16 or FP8 does, and choose the experts that it chose in fp32."""

from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import eager_mask

_FUSED_SINKS = "nemo_lite_fused_sinks"


def _as_fp8(values: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    scale = torch.finfo(dtype).max / values.abs().max().float().clamp(min=1e-30)
    return ((values.float() * scale).to(dtype).float() / scale).to(values.dtype)


def round_linears_to_fp8(model: nn.Module, names: Container[str | None]) -> None:
    """The linear layers with these last names round their weights, inputs and incoming gradients."""

    def round_inputs(_linear: Any, inputs: tuple[Tensor]) -> Tensor:
        return _as_fp8(inputs[0].detach()) + (inputs[0] - inputs[0].detach())  # The gradient passes through.

    def round_gradient(_linear: Any, _inputs: Any, outputs: Tensor) -> None:
        if outputs.requires_grad:
            outputs.register_hook(lambda grad: _as_fp8(grad, torch.float8_e5m2))

    for path, linear in model.named_modules():
        if isinstance(linear, nn.Linear) and path.rpartition(".")[2] in names:
            linear.weight.data = _as_fp8(linear.weight.data)
            linear.register_forward_pre_hook(round_inputs)
            linear.register_forward_hook(round_gradient)


def fuse_attention_with_sinks(model: Any) -> None:
    """transformers attends eagerly where there are sinks, and with a fused kernel in other families.

    A fused kernel's backward pass reads its own rounded output, which can double the error of the keys'
    gradients. No run can afford eager attention, so the fused kernel's error is the one to compare with.
    """
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        transformers.AttentionInterface.register(_FUSED_SINKS, _attend_with_sinks)
        transformers.AttentionMaskInterface.register(_FUSED_SINKS, eager_mask)
        model.config._attn_implementation = _FUSED_SINKS


def _attend_with_sinks(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float,
    s_aux: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The sink is one more key, with no value. Its score comes from new columns of the heads."""
    heads, size = query.shape[1], query.shape[3]
    key, value = (F.pad(x.repeat_interleave(heads // x.shape[1], 1), (0, 8, 0, 1)) for x in (key, value))
    key[:, :, -1, size] = -1e4 if s_aux is None else s_aux / scaling
    query = F.pad(query, (0, 8), value=1.0)
    mixed = F.scaled_dot_product_attention(query, key, value, F.pad(mask, (0, 1)), scale=scaling)
    return mixed[..., : value.shape[3] - 8].transpose(1, 2).contiguous(), None


class SameChoices(TorchFunctionMode):
    """It records what each call of `topk` picks. After `replay`, the same calls pick the same again."""

    def __init__(self) -> None:
        super().__init__()
        self._picked: list[Tensor] = []
        self._is_replaying = False

    def replay(self) -> None:
        self._picked.reverse()
        self._is_replaying = True

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        if not self._is_replaying:
            self._picked.append(result[1])
            return result
        picked, dim = self._picked.pop(), args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        return torch.return_types.topk((args[0].gather(dim, picked), picked))
