"""Megatron's distributed optimizer as Lightning expects one, and the learning-rate schedule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_lite import console
from nemo_lite.backends.patches import Patches
from nemo_lite.config.schema import OptimSettings


@dataclass(frozen=True)
class Shard:
    """The values `start` to `stop` of a parameter, which this rank updates for its DP and CP peers."""

    parameter: Any
    start: int
    stop: int
    master: Tensor  # fp32
    moments: dict[str, Tensor]


class MegatronOptimizer(torch.optim.Optimizer):
    def __init__(self, model: Any, settings: OptimSettings, groups: Any, patches: Patches) -> None:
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
        self._adam, self._model, self._patches = self._megatron.optimizer, model, patches
        self._clip_grad = settings.clip_grad
        for group in self._adam.param_groups:
            # Only Megatron's own scheduler would apply wd_mult, which spares norms and biases.
            group |= {"weight_decay": settings.weight_decay * group["wd_mult"], "fused": True}
            # Filled now, so that a checkpoint has somewhere to load to and memory is known before step 1.
            for master in group["params"]:
                moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
                self._adam.state[master] = {"step": master.new_zeros(()), **moments}
        super().__init__([{"params": []}], self._adam.defaults)
        self.param_groups, self.state = self._adam.param_groups, self._adam.state

    def shards(self) -> Iterator[Shard]:
        for parameter, (group, index) in self._megatron.model_param_group_index_map.items():
            values = self._megatron._get_model_param_range_map(parameter)["param"]
            master = self.param_groups[group]["params"][index]
            moments = {name: value for name, value in self.state[master].items() if name != "step"}
            yield Shard(parameter, values.start, values.end, master, moments)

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

    def clip(self, norm: float, device: torch.device) -> None:
        """Have the next update divide the gradients as it reads them."""
        excess = (norm + 1e-6) / self._clip_grad if self._clip_grad else 1.0
        self._adam.grad_scale = torch.full((), excess, device=device) if excess > 1 else None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with self._patches.applied():
            self._megatron.step_with_ready_grads()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this after the step has made its gradients. The next step clears them itself."""

    def masters_changed(self, steps_taken: int) -> None:
        for state in self.state.values():
            state["step"].fill_(steps_taken)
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
