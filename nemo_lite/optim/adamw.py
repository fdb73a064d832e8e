"""Megatron's distributed optimizer as Lightning expects one, and the learning-rate schedule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_lite.backends.base import AdamStep, AdamTensors, Backend
from nemo_lite.backends.patches import Patches
from nemo_lite.config.schema import OptimSettings
from nemo_lite.support import console


@dataclass(frozen=True)
class Shard:
    """The values `start` to `stop` of a parameter, which this rank updates for its DP and CP peers."""

    parameter: Any
    start: int
    stop: int
    master: Tensor  # fp32
    moments: dict[str, Tensor]


class MegatronOptimizer(torch.optim.Optimizer):
    """Megatron shards the state and gathers the new weights. The back end does Adam's arithmetic."""

    def __init__(
        self, model: Any, settings: OptimSettings, groups: Any, patches: Patches, backend: Backend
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
        (self._megatron,) = chained.chained_optimizers
        self._model, self._patches, self._adam = model, patches, backend.adam
        self._clip_grad, self._grad_divisor, self._steps_taken = settings.clip_grad, 1.0, 0
        super().__init__([{"params": []}], self._megatron.optimizer.defaults)
        self.param_groups = self._megatron.optimizer.param_groups
        for group in self.param_groups:
            # Only Megatron's own scheduler would apply wd_mult, which spares norms and biases.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            # Filled now, so that a checkpoint has somewhere to load to and memory is known before step 1.
            for master in group["params"]:
                self.state[master] = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
        self._weights = {
            shard.master: shard.parameter.data.view(-1)[shard.start : shard.stop] for shard in self.shards()
        }

    def shards(self) -> Iterator[Shard]:
        for parameter, (group, index) in self._megatron.model_param_group_index_map.items():
            values = self._megatron._get_model_param_range_map(parameter)["param"]
            master = self.param_groups[group]["params"][index]
            yield Shard(parameter, values.start, values.end, master, self.state[master])

    def squared_norm(self) -> Tensor | float:
        """This rank's share of the gradient's squared norm; a replicated value counts on one rank only."""
        self._megatron.prepare_grads()
        if not (grads := self._megatron.get_grads_for_grad_norm()):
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
            if not self._model.ddp_config.overlap_param_gather:  # else the next forward pass gathers
                with self._patches.applied():
                    self._megatron.start_param_sync_for_bucket_group_subset()
        return loss

    def _update(self, group: dict[str, Any]) -> None:
        shards = [
            AdamTensors(self._weights[master], master, master.grad, **self.state[master])
            for master in group["params"]
            if master.grad is not None
        ]
        options = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
        self._adam(shards, AdamStep(self._steps_taken, grad_divisor=self._grad_divisor, **options))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this after the step has made its gradients. The next step clears them itself."""

    def masters_changed(self, steps_taken: int) -> None:
        self._steps_taken = steps_taken
        with self._patches.applied(), torch.no_grad():
            self._megatron._copy_main_params_to_model_params()
            self._model.start_param_sync(force_sync=True)

    # The state is sharded, so it travels with the weights: see checkpoint/tensors.py.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """As in transformers: a warm-up starts from 0, and a decay ends at 0."""

    def __init__(self, optimizer: MegatronOptimizer, settings: OptimSettings, total_steps: int) -> None:
        warmup = settings.warmup_steps
        self.warmup = math.ceil(warmup * total_steps if warmup < 1 else warmup)
        if self.warmup >= total_steps > 1:
            console.warn(f"optim.warmup_steps={warmup:g} outlasts the run, so optim.lr is never reached.")
        self.settings, self.total_steps = settings, total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        done = min((step - self.warmup) / max(self.total_steps - self.warmup, 1), 1)
        decays = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        share = step / self.warmup if step < self.warmup else decays[self.settings.schedule]
        return [self.settings.lr * share] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The rate is worked out anew, as a resumed run may have another number of steps."""
        self.last_epoch = state_dict["step"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
