"""Give transformers' routers the expected choices. Each family has its own, but nearly all call `topk`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# (a key for the call, scores, our choices, the whole step's expected ones, origins) -> the choices to take
Judge = Callable[[Any, Tensor, Tensor, Tensor, Tensor], Tensor]


class _Choosing(TorchFunctionMode):
    """It holds while one layer's router runs."""

    def __init__(self, network: Any, count: int, expected: Tensor, judge: Judge) -> None:
        super().__init__()
        self._network, self._count, self._expected, self._judge = network, count, expected, judge

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        batch, this_pass = self._network.running
        if function not in (torch.topk, Tensor.topk) or this_pass.routed is None:
            return result
        scores, origins = args[0], batch.origins[self._network.rows.places]
        if scores.shape != (len(origins), self._count) or result[1].shape[1:] != self._expected.shape[1:]:
            return result  # It chooses something else, such as groups of experts.
        key = id(self), *batch.rows.tolist()
        chosen = self._judge(key, scores.detach().float(), result[1], self._expected, origins)
        return torch.return_types.topk((scores.gather(1, chosen), chosen))

    def start(self, *_: Any) -> None:
        self.__enter__()

    def stop(self, *_: Any) -> None:
        self.__exit__(None, None, None)


def replay_in_transformers(network: Any, expected: list[Tensor], judge: Judge) -> None:
    mixtures = [
        part for part in network.module.modules() if hasattr(getattr(part, "experts", None), "num_experts")
    ]
    if len(mixtures) != len(expected) or network.rows.runs_some_alone:
        return
    for mixture, choices in zip(mixtures, expected, strict=True):
        mode = _Choosing(network, mixture.experts.num_experts, choices.to(network.device), judge)
        # Where a whole block holds the experts, its hooks would not run again as it is recomputed.
        chooser = getattr(mixture, "router", mixture) if hasattr(mixture, "self_attn") else mixture
        chooser.register_forward_pre_hook(mode.start)
        chooser.register_forward_hook(mode.stop, always_call=True)
