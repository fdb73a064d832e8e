"""AdamW over the shards of Megatron's DDP, as Lightning expects an optimizer."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from nemo_lite.backends.base import AdamStep, AdamTensors, Backend
from nemo_lite.config.schema import OptimSettings
from nemo_lite.engine.frozen import Span
from nemo_lite.engine.replicas import Replicas
from nemo_lite.engine.shards import Shard, Shards
from nemo_lite.support.errors import NemoLiteError


class MegatronOptimizer(torch.optim.Optimizer):
    """Megatron sums the gradients and gathers the new weights. The back end does Adam's arithmetic."""

    def __init__(
        self,
        replicas: Replicas,
        settings: OptimSettings,
        backend: Backend,
        frozen_spans: Callable[[Any], Sequence[Span]],
    ) -> None:
        self.replicas, self._adam, named = replicas, backend.adam, dict(replicas.wrapped.named_parameters())
        self._clip_grad, self._grad_divisor, self._steps_taken = settings.clip_grad, 1.0, 0
        self._shards = Shards(replicas.wrapped, settings, frozen_spans)
        self._frozen = [parameter for parameter in named.values() if not parameter.requires_grad]
        # Norms and biases do not decay.
        spared = {each for name, each in named.items() if each.dim() == 1 or name.endswith(".bias")}
        trained = [shard for shard in self._shards if shard.moments]
        # A group's number is in the names that Lightning logs, so one that no parameter needs is left out.
        decaying = {each not in spared for each in named.values() if each.requires_grad} or {True}
        kinds = sorted(decaying, reverse=True)
        self._groups = [
            [each for each in trained if (each.parameter not in spared) == kind] for kind in kinds
        ]
        groups = [
            {"params": [shard.weight for shard in shards], "weight_decay": settings.weight_decay * decays}
            for shards, decays in zip(self._groups, kinds, strict=True)
        ]
        super().__init__(groups, {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps})
        for shard in trained:  # A callback finds these where any optimizer has them, and may change them.
            shard.weight.grad_dtype = shard.grad.dtype
            shard.weight.grad, self.state[shard.weight] = shard.grad, shard.moments

    def shards(self) -> list[Shard]:
        if self._shards.is_on_host:  # The GPU may still be writing there.
            torch.cuda.synchronize()
        return self._shards

    def check_frozen(self) -> None:
        """A callback may freeze a parameter at any time, but one that began frozen has no state."""
        if any(parameter.requires_grad for parameter in self._frozen):
            raise NemoLiteError(
                "A callback unfroze a parameter that was frozen when the optimizer was built, so it has no "
                "gradient buffer. Leave it trainable in `setup`, and freeze it in `on_fit_start` instead."
            )

    def squared_norm(self, copies: Container[Any]) -> Tensor | float:
        """This rank's share of the gradient's squared norm. Other ranks count the parameters in `copies`."""
        grads = [shard.grad for shard in self._shards if shard.moments and shard.parameter not in copies]
        if not grads:
            return 0.0
        if grads[0].is_cuda:
            return torch.stack(torch._foreach_norm(grads)).double().square().sum()
        # A CPU adds a norm up in sequence, which loses digits over millions of values.
        parts = [
            torch.linalg.vector_norm(part, dtype=torch.float64)
            for grad in grads
            for part in grad.split(2**22)
        ]
        return torch.stack(parts).square().sum()

    def clip(self, norm: float) -> None:
        """Have the next update divide the gradients as it reads them."""
        self._grad_divisor = max((norm + 1e-6) / self._clip_grad, 1.0) if self._clip_grad else 1.0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self._steps_taken += 1
        # The device has been idle since the step's one wait, so as little as possible comes before this.
        with torch.no_grad():
            for group, shards in zip(self.param_groups, self._groups, strict=True):
                options = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
                tensors = (
                    AdamTensors(shard.master, shard.grad, **shard.moments)
                    for shard in shards
                    if shard.parameter.requires_grad
                )
                self._adam(tensors, AdamStep(self._steps_taken, grad_divisor=self._grad_divisor, **options))
        if not self.replicas.gathers_in_forward:
            self.replicas.gather()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this after the step has made its gradients. The next step clears them itself."""

    def masters_changed(self, steps_taken: int | None = None) -> None:
        """Bring the masters to all ranks. After a load, `steps_taken` is that of the loaded moments."""
        if steps_taken is not None:
            self._steps_taken = steps_taken
        self.replicas.gather()

    # The state is sharded, so it travels with the weights: see checkpoint/tensors.py.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
