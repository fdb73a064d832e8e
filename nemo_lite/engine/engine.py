"""This rank's model, and the two things that it does with a step: score it, or make its gradients."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.backends.megatron_private import Patches, choose_gtp_reduction
from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.step import Step
from nemo_lite.batching.targets import TokenGradient
from nemo_lite.config.schema import Settings
from nemo_lite.engine.adamw import MegatronOptimizer
from nemo_lite.engine.frozen import UnsavedValues, frozen_spans
from nemo_lite.engine.pipeline import run_schedule
from nemo_lite.engine.replicas import Replicas
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.moe import balance
from nemo_lite.model.network import Network, OwnNetwork
from nemo_lite.model.passes import Pass
from nemo_lite.model.pieces import checksums
from nemo_lite.parallel.groups import ProcessGroups
from nemo_lite.support.errors import NemoLiteError

# (a micro-batch's outputs, which of the step's rows they are) -> their share of the step's loss
LossOf = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class StepResult:
    """Of the global batch, on the host, and the same on every rank."""

    loss: float
    grad_norm: float
    outputs: Tensor  # [rows, sequences, width]
    log_probs: Tensor  # Of all targets, if the task's terms keep them.
    metrics: dict[str, float]  # Of the routers, if the model has any.


class OutOfMemory(NemoLiteError):
    pass


class _Shares(NamedTuple):
    """This rank's parts of a step's numbers. Each sums over the world to the whole."""

    loss: Tensor
    outputs: Tensor
    log_probs: Tensor
    routed: Tensor  # [layers, 2, experts], as in `balance`.


def _network(source: ModelSource | None, settings: Settings, *arguments: Any) -> Network:
    if settings.model.backend != "transformers":
        return OwnNetwork(settings, *arguments)
    from nemo_lite.model.any_model.network import TransformersNetwork  # Its imports take seconds.

    return TransformersNetwork(source or ModelSource.open(settings.model), settings, *arguments)


class Engine:
    def __init__(
        self,
        settings: Settings,
        model: TrainedModel,
        weights: InitialWeights,
        groups: ProcessGroups,
        device: torch.device,
        source: ModelSource | None = None,
        only_scores: bool = False,
    ) -> None:
        """An engine that `only_scores` may live beside the one that trains."""
        if not model.architecture.experts:  # Of a student and its teacher, only one may have any to split.
            groups = replace(groups, layout=replace(groups.layout, ep=1, expert_tp=1))
        model.architecture.check_layout(groups.layout)
        self.settings, self.model, self.groups, self.device = settings, model, groups, device
        self.runtime = Runtime.resolve(settings, device.type, [device.index or 0])
        self.patches, self.weights = Patches(self.runtime, groups), weights
        self.optimizer: MegatronOptimizer | None = None
        self._source = source
        self.network = _network(source, settings, model, self.runtime, groups, device, only_scores)
        with self.megatron_running():
            self.network.build(weights)
        self.gpt = self._wrapped = self.network.module
        self.pieces, self.copies = self.network.pieces, self.network.copies
        self._initial_checksums: list[int] | None = None
        self.unsaved = UnsavedValues(self.pieces, model)

    @property
    def backend(self) -> Backend:
        return self.network.backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        self.network.backend = backend

    def report(self) -> None:
        self.network.report()

    def frozen_copy(self, other: InitialWeights | None) -> "Engine":
        """The same model in the same layout, with `other` weights or else the initial ones."""
        weights = other or self.weights
        return Engine(
            self.settings, self.model, weights, self.groups, self.device, self._source, only_scores=True
        )

    def prepare_to_train(self) -> MegatronOptimizer:
        """Add the gradient buffers and the optimizer state, which scoring alone does not need."""
        if self.optimizer is None:
            with self.megatron_running():
                self.optimizer = MegatronOptimizer(
                    Replicas(self.gpt, self.settings.parallel, self.groups, self.patches),
                    self.settings.optim,
                    self.backend,
                    lambda parameter: frozen_spans(self.pieces[parameter], parameter.numel(), self.model),
                )
            self._wrapped = self.optimizer.replicas.wrapped
        return self.optimizer

    def warm_up(self, steps: Iterable[Step]) -> None:
        """Have the kernels for these steps' sizes chosen and compiled now, as each would stall a step."""
        with self.megatron_running():
            self.network.warm_up(
                batch for step in steps for part in step.parts for batch in part.micro_batches
            )

    def mark_weights_as_initial(self) -> None:
        """Spare `initial_weights` a second load, unless the weights are edited after this call."""
        self._initial_checksums = checksums(self.pieces)

    @contextmanager
    def initial_weights(self, other: InitialWeights | None = None) -> Iterator[None]:
        """Hold the weights of `model.path`, or `other`. Those that the model has now come back afterwards."""
        with self.megatron_running():
            ensure_params_ready(self.pieces)
        edited = {}
        if other is not None or checksums(self.pieces) != self._initial_checksums:
            edited = {parameter: parameter.data.to("cpu", copy=True) for parameter in self.pieces}
            self.network.load(other or self.weights)
        yield
        if (
            other is not None and self.settings.model.quantize
        ):  # Quantized weights keep their scales elsewhere.
            self.network.load(self.weights)
        for parameter, values in edited.items():
            parameter.data.copy_(values)

    @contextmanager
    def holding(self, values: dict[Any, Tensor]) -> Iterator[None]:
        """Point some parameters at other memory for a while, with no copy."""
        with self.megatron_running():
            ensure_params_ready(values)  # An overlapped gather would otherwise end in the wrong memory.
        own = {parameter: parameter.data for parameter in values}
        try:
            for parameter, other in values.items():
                parameter.data = other
            yield
        finally:
            for parameter, data in own.items():
                parameter.data = data

    def score(self, step: Step) -> Tensor:
        """Every row's outputs, on the device, with no gradient."""
        return self._scored(step, lambda shares: shares.outputs)

    def score_tokens(self, step: Step) -> Tensor:
        """Every target's log-probability, for a task whose terms keep them."""
        return self._scored(step, lambda shares: shares.log_probs)

    def _scored(self, step: Step, pick: Callable[[_Shares], Tensor]) -> Tensor:
        with self.megatron_running(), torch.no_grad():
            values = pick(self._run(step))
            dist.all_reduce(values, group=self.groups.world)
            return values

    def hidden_states(self, step: Step) -> list[Tensor]:
        """Each micro-batch's inputs to the output layer, [targets, hidden size]. Earlier stages get none."""
        hidden: list[Tensor] = []
        with self.megatron_running(), torch.no_grad():
            self._run(step, hidden=hidden)
        return hidden

    def forward_backward(
        self,
        step: Step,
        loss_of: LossOf,
        token_gradient: TokenGradient | None,
        meanwhile: Callable[[], Any] | None = None,
    ) -> StepResult:
        """`meanwhile` runs on the host once the device has all its work."""
        optimizer = self.prepare_to_train()
        optimizer.check_frozen()
        if self.groups.layout.gtp > 1:
            choose_gtp_reduction(self.pieces)
        with self.megatron_running():
            balance_loss, balance_gradient = self._balance(step)
            optimizer.replicas.start_gradients()
            shares = self._run(
                step, loss_of, token_gradient, counts_routing=True, balance_gradient=balance_gradient
            )
            squared_norm = torch.zeros_like(shares.loss) + optimizer.squared_norm(self.copies)
        totals = torch.cat([squared_norm, *(share.flatten().double() for share in shares)])
        dist.all_reduce(totals, group=self.groups.world)
        if meanwhile is not None:
            meanwhile()
        # This is the step's one wait for the device.
        sizes = [1, *(share.numel() for share in shares)]
        squared_norm, loss, outputs, log_probs, routed = totals.cpu().split(sizes)
        metrics = (
            {"expert_imbalance": balance.imbalance(routed.view_as(shares.routed))} if routed.any() else {}
        )
        if balance_loss is not None:
            metrics["router_aux_loss"] = balance_loss.item()
            loss += self.settings.model.router_aux_loss_coef * metrics["router_aux_loss"]
        outputs = outputs.float().view_as(shares.outputs)
        return StepResult(loss.item(), squared_norm.sqrt().item(), outputs, log_probs.float(), metrics)

    def _balance(self, step: Step) -> tuple[Tensor | None, Tensor | None]:
        """The balance loss needs the whole global batch's choices first, which costs a forward pass."""
        coefficient, experts = self.settings.model.router_aux_loss_coef, self.model.architecture.experts
        if not coefficient or experts is None:
            return None, None
        with torch.no_grad():
            routed = self._run(step, counts_routing=True).routed
        dist.all_reduce(routed, group=self.groups.world)
        loss, gradient = balance.balance_loss(routed, experts.chosen)
        return loss, coefficient * gradient

    def _run(
        self,
        step: Step,
        loss_of: LossOf | None = None,
        token_gradient: TokenGradient | None = None,
        counts_routing: bool = False,
        balance_gradient: Tensor | None = None,
        hidden: list[Tensor] | None = None,
    ) -> _Shares:
        """Run the step's micro-batches through Megatron's schedule. With `loss_of`, backward too."""
        groups, architecture = self.groups.collection, self.model.architecture
        terms = step.micro_batches[0].terms
        width, targets = self.model.head_size or terms.width, int(step.target_counts.double().sum())
        experts = architecture.experts.count if architecture.experts else 0
        shares = _Shares(
            torch.zeros(1, dtype=torch.float64, device=self.device),
            torch.zeros(*step.target_counts.shape, width, device=self.device),
            torch.zeros(targets if terms.keeps_log_probs else 0, device=self.device),
            torch.zeros(architecture.depth, 2, experts, dtype=torch.float64, device=self.device),
        )
        routed = shares.routed if counts_routing else None
        log_probs = shares.log_probs if terms.keeps_log_probs else None
        this_pass = Pass(token_gradient, routed, balance_gradient, log_probs, hidden)
        is_reporting_rank = groups.tp.rank() == groups.cp.rank() == 0  # Its peers hold the same outputs.

        def forward(batches: Iterator[Any], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            batch = next(batches).to(self.device)

            def on_last_stage(numbers: Tensor) -> tuple[Tensor, int, None]:
                share = loss_of(numbers, batch.rows) if loss_of else numbers.new_zeros(())
                if is_reporting_rank:
                    shares.loss.add_(share.detach())
                    shares.outputs.index_copy_(0, batch.rows, numbers.detach())
                return share, 0, None  # Given three values, the schedule does not rescale the loss.

            return self.network.forward(model, batch, this_pass), on_last_stage

        self._set_mode(is_training=loss_of is not None)
        run_schedule(self.gpt, self._wrapped, self.groups, forward, step.micro_batches, loss_of is None)
        self._set_mode(is_training=True)
        return shares

    def _set_mode(self, is_training: bool) -> None:
        if self.gpt.training != is_training:  # The device would idle while every module is visited.
            self.gpt.train(is_training)

    @contextmanager
    def megatron_running(self) -> Iterator[None]:
        # Megatron reuses buffers between calls, which one made in Lightning's inference mode forbids.
        try:
            with self.patches.applied(), torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            splitting = (
                ", or split the model with parallel.tp, parallel.pp or parallel.cp. `nemo-lite plan` with "
                "the same overrides shows what fits."
            )
            if self.runtime.backend == "transformers":
                splitting = ", or add model.quantize=nf4 to LoRA."
            raise OutOfMemory(
                f"Out of memory on {self.device}. Lower data.micro_batch_tokens (or data.micro_batch_size) "
                f"or data.max_length, set model.recompute=full or peft=lora{splitting}"
            ) from None
