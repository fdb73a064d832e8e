"""See and change choices of transformers' routers. Each family has its own, but nearly all call `topk`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# (the router's number, its scores [tokens, experts], its choices [tokens, K]) -> the choices to take
Steer = Callable[[int, Tensor, Tensor], Tensor]


class Routers:
    def __init__(self, model: Any) -> None:
        self.steering: dict[str, Steer] = {}  # By purpose. While it is empty, the routers run untouched.
        mixtures = [
            part for part in model.modules() if hasattr(getattr(part, "experts", None), "num_experts")
        ]
        self.count = len(mixtures)
        for number, mixture in enumerate(mixtures):
            mode = _Choosing(number, mixture.experts.num_experts, self.steering)
            # Where a whole block holds the experts, its hooks would not run again as it is recomputed.
            chooser = getattr(mixture, "router", mixture) if hasattr(mixture, "self_attn") else mixture
            chooser.register_forward_pre_hook(mode.start)
            chooser.register_forward_hook(mode.stop, always_call=True)


class _Choosing(TorchFunctionMode):
    """It holds while one layer's router runs."""

    def __init__(self, number: int, experts: int, steering: dict[str, Steer]) -> None:
        super().__init__()
        self._number, self._experts, self._steering = number, experts, steering

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        # Other calls choose something else, such as groups of experts.
        if function not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result
        scores, chosen = args[0], result[1]
        for steer in self._steering.values():
            chosen = steer(self._number, scores.detach(), chosen)
        return torch.return_types.topk((scores.gather(1, chosen), chosen))

    def start(self, *_: Any) -> None:
        if self._steering:
            self.__enter__()

    def stop(self, *_: Any) -> None:
        if self._steering:
            self.__exit__(None, None, None)
