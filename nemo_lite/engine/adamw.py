"""Megatron's distributed optimizer as Lightning expects one."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_lite.backends.base import AdamStep, AdamTensors, Backend
from nemo_lite.backends.megatron_private import Patches, owned_range
from nemo_lite.backends.torch_layers import adopt_edits
from nemo_lite.config.schema import OptimSettings
from nemo_lite.engine.frozen import Span
from nemo_lite.support.errors import NemoLiteError

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Shard:
    """The values `start` to `stop` of a parameter, which this rank updates for its DP and CP peers."""

    parameter: Any
    start: int
    stop: int
    master: Tensor  # It is always fp32.
    moments: dict[str, Tensor]  # Frozen values have none.

    @cached_property
    def weight(self) -> Tensor:
        return self.parameter.data.view(-1)[self.start : self.stop]


def _shards_of(
    parameter: Any, owned: Any, master: Tensor, frozen: Sequence[Span], dtype: torch.dtype
) -> Iterator[Shard]:
    """Megatron's shard of a parameter, cut wherever frozen and trained values meet."""
    inner_edges = (edge for span in frozen for edge in span if owned.start < edge < owned.end)
    cuts = sorted({owned.start, owned.end, *inner_edges})
    for start, stop in pairwise(cuts):
        part = master if len(cuts) == 2 else master.detach()[start - owned.start : stop - owned.start]
        # The moments are made now, so a checkpoint can be loaded into them and step 1 needs no more memory.
        names = () if any(first <= start < last for first, last in frozen) else MOMENTS
        yield Shard(
            parameter, start, stop, part, {name: torch.zeros_like(part, dtype=dtype) for name in names}
        )


class MegatronOptimizer(torch.optim.Optimizer):
    """Megatron shards the state and gathers the new weights. The back end does Adam's arithmetic."""

    def __init__(
        self,
        model: Any,
        settings: OptimSettings,
        groups: Any,
        patches: Patches,
        backend: Backend,
        frozen_spans: Callable[[Any], Sequence[Span]],
    ) -> None:
        config = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        chained = get_megatron_optimizer(config, [model], pg_collection=groups, use_gloo_process_groups=False)
        # Megatron makes one optimizer for each set of ranks that share a gradient.
        self._megatron = [each for each in chained.chained_optimizers if not each.is_stub_optimizer]
        self._model, self._patches, self._adam = model, patches, backend.adam
        self._clip_grad, self._grad_divisor, self._steps_taken = settings.clip_grad, 1.0, 0
        super().__init__([{"params": []}], {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps})
        self.param_groups = [group for each in self._megatron for group in each.optimizer.param_groups]
        for group in self.param_groups:
            # Only Megatron's own scheduler would apply wd_mult, which spares norms and biases.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
        self._shards: dict[Tensor, list[Shard]] = {}  # The keys are Megatron's masters.
        dtype = torch.bfloat16 if settings.moments == "bf16" else torch.float32
        for each in self._megatron:
            for parameter, (number, index) in each.model_param_group_index_map.items():
                master = each.optimizer.param_groups[number]["params"][index]
                owned = owned_range(each, parameter)
                self._shards[master] = list(
                    _shards_of(parameter, owned, master, frozen_spans(parameter), dtype)
                )
        self._frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        self.state.update({shard.master: shard.moments for shard in self.shards()})

    def shards(self) -> Iterator[Shard]:
        return (shard for shards in self._shards.values() for shard in shards)

    def check_frozen(self) -> None:
        """A callback may freeze a parameter at any time, but one that began frozen has no state."""
        if any(parameter.requires_grad for parameter in self._frozen):
            raise NemoLiteError(
                "A callback unfroze a parameter that was frozen when the optimizer was built, so it has no "
                "gradient buffer. Leave it trainable in `setup`, and freeze it in `on_fit_start` instead."
            )

    def adopt_edits(self) -> None:
        """Bring a callback's edits of the weights into the masters. An update does this by itself."""
        with torch.no_grad():
            for shard in self.shards():
                adopt_edits(shard.weight, shard.master)

    def squared_norm(self, copies: Container[Any]) -> Tensor | float:
        """This rank's share of the gradient's squared norm. Other ranks count the parameters in `copies`."""
        for each in self._megatron:
            each.prepare_grads()
        for master, shards in self._shards.items():
            if len(shards) > 1 and master.grad is not None:
                grads_of_shards = master.grad.split([len(shard.master) for shard in shards])
                for shard, grad in zip(shards, grads_of_shards, strict=True):
                    shard.master.grad = grad
        counted = (
            shard.master.grad for shard in self.shards() if shard.moments and shard.parameter not in copies
        )
        if not (grads := [grad for grad in counted if grad is not None]):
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
            for group in self.param_groups:
                self._update(group)
            # With overlap, the next forward pass gathers the new weights.
            if not self._model.ddp_config.overlap_param_gather:
                with self._patches.applied():
                    self._model.start_param_sync()
        return loss

    def _update(self, group: dict[str, Any]) -> None:
        shards = [
            AdamTensors(shard.weight, shard.master, shard.master.grad, **shard.moments)
            for master in group["params"]
            for shard in self._shards[master]
            if shard.moments and shard.master.grad is not None and shard.parameter.requires_grad
        ]
        options = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
        self._adam(shards, AdamStep(self._steps_taken, grad_divisor=self._grad_divisor, **options))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this after the step has made its gradients. The next step clears them itself."""

    def masters_changed(self, steps_taken: int | None = None) -> None:
        """Bring the masters into the model. After a load, `steps_taken` is that of the loaded moments."""
        if steps_taken is not None:
            self._steps_taken = steps_taken
        with self._patches.applied(), torch.no_grad():
            for shard in self.shards():
                shard.weight.copy_(shard.master)
            self._model.start_param_sync(force_sync=True)

    # The state is sharded, so it travels with the weights: see checkpoint/tensors.py.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
