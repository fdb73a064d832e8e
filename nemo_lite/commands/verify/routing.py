"""Tell a choice of experts that rounding has flipped from one that is wrong.

A flipped choice changes a token's result by far more than rounding does. So the checked step takes
transformers' choices in place of its own, and each choice that differs is judged by how close the call was.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# For each precision: how far apart two experts may lie in a close call, in standard deviations of the token's
# scores, and the share of choices that may differ by more. Errors add up over layers, so a few always do in
# bf16.
_CLOSE_CALLS = {"fp32": (1e-3, 0.0), "bf16": (0.1, 0.01), "fp8": (0.5, 0.01)}


@dataclass(frozen=True)
class Flips:
    choices: int  # One for each token in each layer.
    close: int
    far: int
    allowed: float

    @property
    def passed(self) -> bool:
        return self.far <= self.allowed * self.choices


class Replay:
    def __init__(self, engine: Any, expected: list[Tensor]) -> None:
        from nemo_lite.model.moe.router import Router

        self._control, (self._gap, self._allowed) = (
            engine.groups.control,
            _CLOSE_CALLS[engine.runtime.precision],
        )
        self._counts: dict[Any, list[int]] = {}
        if engine.runtime.backend == "transformers":
            network, expected = engine.network, [each.to(engine.device) for each in expected]
            if network.routers.count == len(expected) > 0 and not network.rows.runs_some_alone:
                network.routers.steering["verify"] = partial(self._steer, network, expected)
            return
        layers = [
            index
            for index, layer in enumerate(engine.model.architecture.layers)
            if hasattr(layer.mlp, "routing")
        ]
        for router in (module for module in engine.gpt.modules() if isinstance(module, Router)):
            theirs = expected[layers.index(router.layer)].to(engine.device)
            router.choose.register_forward_hook(partial(self._replace, router, theirs))

    def _replace(self, router: Any, expected: Tensor, _module: Any, inputs: Any, ours: Tensor) -> Tensor:
        scores, context = inputs
        if context.routed is None:  # The pass scores other rows than the step's own.
            return ours
        key = router.layer, *context.batch.rows.tolist()
        origins = router.mine(context.batch.origins)
        return self._judge(key, scores, ours, expected, origins, router.choose.margin_of_groups(scores))

    def _steer(
        self, network: Any, expected: list[Tensor], router: int, scores: Tensor, ours: Tensor
    ) -> Tensor:
        batch, this_pass = network.running
        origins, theirs = batch.origins[network.rows.places], expected[router]
        if this_pass.routed is None or ours.shape != (len(origins), theirs.shape[1]):
            return ours
        return self._judge((router, *batch.rows.tolist()), scores.float(), ours, theirs, origins)

    def _judge(
        self,
        key: Any,
        scores: Tensor,
        ours: Tensor,
        expected: Tensor,
        origins: Tensor,
        margin_of_groups: Tensor | None = None,
    ) -> Tensor:
        """Count the flips, once for each key however often it is recomputed. Give the expected choices.

        A close call between two groups of experts can change a token's experts by far more than it was close.
        """
        is_real, theirs = origins >= 0, expected[origins]
        spread = scores.where(scores.isfinite(), scores.amax(1, keepdim=True)).std(1)
        gap = (scores.gather(1, ours).amin(1) - scores.gather(1, theirs).amin(1)).abs()
        gap = (gap.clamp(max=torch.inf if margin_of_groups is None else margin_of_groups) / spread)[is_real]
        self._counts[key] = [
            len(gap),
            int(((gap > 0) & (gap <= self._gap)).sum()),
            int((gap > self._gap).sum()),
        ]
        return theirs.where(is_real[:, None], ours)

    def flips(self) -> Flips:
        """Every rank must call this."""
        counts = torch.tensor([[0, 0, 0], *self._counts.values()]).sum(0)
        dist.all_reduce(counts, group=self._control)
        choices, close, far = counts.tolist()
        return Flips(choices, close, far, self._allowed)
