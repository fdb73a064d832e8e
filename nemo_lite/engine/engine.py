"""This rank's model, and the two things that it does with a step: score it, or make its gradients."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import distributed, fp8_utils
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.tensor_parallel.gtp_api import is_gtp_param
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.backends.megatron_private import Patches, release_model
from nemo_lite.backends.runtime import Runtime
from nemo_lite.backends.torch_layers import torch_backend
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.packing import Packing, last_layer_rows
from nemo_lite.batching.step import Step
from nemo_lite.config.schema import Settings
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.build import build_gpt
from nemo_lite.model.log_probs import OutputLayer
from nemo_lite.model.moe import balance
from nemo_lite.model.parts import BatchContext
from nemo_lite.model.pieces import Placement, checksums, load_weights
from nemo_lite.model.readout import Readout
from nemo_lite.optim.adamw import MegatronOptimizer
from nemo_lite.parallel.groups import ProcessGroups
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

# (a micro-batch's outputs, which of the step's rows they are) -> their share of the step's loss
LossOf = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class StepResult:
    """Of the global batch, on the host, and the same on every rank."""

    loss: float
    grad_norm: float
    outputs: Tensor  # [rows, sequences, width]
    metrics: dict[str, float]  # Of the routers, if the model has any.


class _Shares(NamedTuple):
    """This rank's parts of a step's numbers. Each sums over the world to the whole."""

    loss: Tensor
    outputs: Tensor
    routed: Tensor  # [layers, 2, experts], as in `balance`.


class Engine:
    def __init__(
        self,
        settings: Settings,
        model: TrainedModel,
        weights: InitialWeights,
        groups: ProcessGroups,
        device: torch.device,
    ) -> None:
        architecture = model.architecture
        architecture.check_layout(groups.layout)
        runtime = Runtime.resolve(settings, device.type, [device.index or 0])
        self.settings, self.model, self.runtime, self.groups, self.device = (
            settings,
            model,
            runtime,
            groups,
            device,
        )
        self.patches, self._weights = Patches(runtime, groups), weights
        self.optimizer: MegatronOptimizer | None = None
        with self._megatron_running():
            self.backend = self._choose_backend()
            self.gpt = self._wrapped = build_gpt(model, settings, runtime, self.backend, groups)
            placement = Placement(self.gpt, model, groups)
            self.pieces, self.copies = placement.pieces, placement.copies
            load_weights(self.pieces, weights)
        self._initial_checksums = checksums(self.pieces)
        self._output_layer = OutputLayer(
            self.backend, architecture.vocab_size, groups.collection.tp, runtime.chunk_logits
        )
        ropes = {layer.attention.rope for layer in architecture.layers}
        self._frequencies = {rope: torch.tensor(rope.frequencies, device=device) for rope in ropes}

    def report(self) -> None:
        runtime, on_gpu = self.runtime, self.device.type == "cuda"
        scaling = f" ({runtime.scaling} scaling)" if runtime.scaling else ""
        kernels = (kernel for layer in self.gpt.decoder.layers for kernel in layer.attention.kernels)
        console.info(
            f"Running on {runtime.device_type} ({self.groups.layout}) in {runtime.precision}{scaling}. "
            f"Back end: {self.backend.name}. Attention: "
            f"{', else '.join(dict.fromkeys(k.label for k in kernels))}."
        )
        is_fp32, chosen = runtime.precision == "fp32", self.settings.model.backend != "auto"
        if on_gpu and runtime.backend == "torch" and not chosen and not is_fp32:
            console.warn("Transformer Engine (the `cuda` extra) is missing, so slower torch layers run.")
        if runtime.scaling and self.model.architecture.experts:
            console.info("The routed experts stay in bf16. The other linear layers run in FP8.")
        if runtime.backend == "te" and is_fp32:
            console.warn(
                "Transformer Engine multiplies fp32 as TF32. model.backend=torch keeps all the bits."
            )

    def prepare_to_train(self) -> MegatronOptimizer:
        """Add the gradient buffers and the optimizer state, which scoring alone does not need."""
        if self.optimizer is None:
            if self.groups.layout.gtp > 1 and any(
                not p.requires_grad and is_gtp_param(p) for p in self.pieces
            ):
                raise NemoLiteError(
                    "Frozen weights do not work with parallel.gtp: Megatron's GTP reuses the buffer of a "
                    "frozen weight."
                )
            settings, groups, config = self.settings, self.groups.collection, self.gpt.config
            options = distributed.DistributedDataParallelConfig(
                use_distributed_optimizer=True,
                grad_reduce_in_fp32=True,
                overlap_grad_reduce=settings.parallel.overlap_grad_reduce,
                overlap_param_gather=settings.parallel.overlap_param_gather,
            )
            with self._megatron_running():
                self._wrapped = distributed.DistributedDataParallel(
                    config, options, self.gpt, pg_collection=groups
                )
                self.optimizer = MegatronOptimizer(
                    self._wrapped, settings.optim, groups, self.patches, self.backend
                )
            weakref.finalize(self, release_model, self._wrapped)
            config.no_sync_func = self._wrapped.no_sync
            # The loss is divided already, so the schedule's count of tokens is dropped.
            config.finalize_model_grads_func = lambda model, _, **kwargs: distributed.finalize_model_grads(
                model, **kwargs
            )
        return self.optimizer

    def warm_up(self, steps: Iterable[Step]) -> None:
        """Have the kernels for these steps' sizes chosen and compiled now, as each would stall a step."""
        layout = self.groups.layout
        # Under GTP, CP and EP a layer that ran alone would leave its peers waiting. Recomputation would fire
        # DDP's hooks.
        entangled = (
            layout.gtp * layout.cp * layout.expert_ranks > 1 or self.settings.model.recompute == "selective"
        )
        if entangled or not self.backend.tunes_for_each_size:
            return
        layers, seen = self.gpt.decoder.layers, set()
        batches = (batch for step in steps for part in step.parts for batch in part.micro_batches)
        with self._megatron_running():
            for batch in (batch.to(self.device) for batch in batches):
                _, context = self._describe(batch, None)
                tokens = len(batch.tokens) // (layout.tp if layout.sequence_parallel else 1)
                attention = [(size - 1).bit_length() for size in batch.spans.sizes]
                read = 0 if context.read is None else last_layer_rows(len(context.read))
                # Whether the batch is short may decide the attention kernel.
                for layer, sizes in (
                    (layers[0], (tokens, *attention, batch.spans.is_short)),
                    (layers[-1], (read,)),
                ):
                    if sizes not in seen:
                        seen.add(sizes)
                        self._run_on_zeros(layer, tokens, context)

    def _run_on_zeros(self, layer: Any, tokens: int, context: BatchContext) -> None:
        """Forward and backward, with none of DDP's gradient hooks fired."""
        shape = tokens, 1, self.model.architecture.hidden_size
        hidden = torch.zeros(shape, dtype=self.runtime.dtype, device=self.device, requires_grad=True)
        with fp8_utils.get_fp8_context(self.gpt.config):
            output, _ = layer(hidden, packed_seq_params=context)
        torch.autograd.grad(output, hidden, torch.zeros_like(output))

    @contextmanager
    def initial_weights(self) -> Iterator[None]:
        """Hold the weights of `model.path`. If a callback has edited them, its edit comes back afterwards."""
        edited = {}
        if checksums(self.pieces) != self._initial_checksums:
            edited = {parameter: parameter.data.to("cpu", copy=True) for parameter in self.pieces}
            load_weights(self.pieces, self._weights)
        yield
        for parameter, values in edited.items():
            parameter.data.copy_(values)

    def score(self, step: Step) -> Tensor:
        """Every row's outputs, on the device, with no gradient."""
        with self._megatron_running(), torch.no_grad():
            outputs = self._run(step).outputs
            dist.all_reduce(outputs, group=self.groups.world)
            return outputs

    def forward_backward(
        self,
        step: Step,
        loss_of: LossOf,
        token_gradient: float | None,
        meanwhile: Callable[[], Any] | None = None,
    ) -> StepResult:
        """`meanwhile` runs on the host once the device has all its work."""
        optimizer = self.prepare_to_train()
        optimizer.check_frozen()
        with self._megatron_running():
            balance_loss, balance_gradient = self._balance(step)
            self._wrapped.zero_grad_buffer()
            shares = self._run(
                step, loss_of, token_gradient, counts_routing=True, balance_gradient=balance_gradient
            )
            squared_norm = torch.zeros_like(shares.loss) + optimizer.squared_norm(self.copies)
        totals = torch.cat([squared_norm, *(share.flatten().double() for share in shares)])
        dist.all_reduce(totals, group=self.groups.world)
        if meanwhile is not None:
            meanwhile()
        # This is the step's one wait for the device.
        squared_norm, loss, outputs, routed = totals.cpu().split([1, *(share.numel() for share in shares)])
        metrics = (
            {"expert_imbalance": balance.imbalance(routed.view_as(shares.routed))} if len(routed) else {}
        )
        if balance_loss is not None:
            metrics["router_aux_loss"] = balance_loss.item()
            loss += self.settings.model.router_aux_loss_coef * metrics["router_aux_loss"]
        return StepResult(
            loss.item(), squared_norm.sqrt().item(), outputs.float().view_as(shares.outputs), metrics
        )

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
        token_gradient: float | None = None,
        counts_routing: bool = False,
        balance_gradient: Tensor | None = None,
    ) -> _Shares:
        """Run the step's micro-batches through Megatron's schedule. With `loss_of`, backward too."""
        groups, architecture = self.groups.collection, self.model.architecture
        width = self.model.head_size or step.micro_batches[0].sums_per_sequence
        experts = architecture.experts.count if architecture.experts else 0
        shares = _Shares(
            torch.zeros(1, dtype=torch.float64, device=self.device),
            torch.zeros(*step.target_counts.shape, width, device=self.device),
            torch.zeros(len(architecture.layers), 2, experts, dtype=torch.float64, device=self.device),
        )
        is_reporting_rank = groups.tp.rank() == groups.cp.rank() == 0  # Its peers hold the same outputs.

        def forward(batches: Iterator[Any], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            batch = next(batches).to(self.device)

            def on_last_stage(numbers: Tensor) -> tuple[Tensor, int, None]:
                share = loss_of(numbers, batch.rows) if loss_of else numbers.new_zeros(())
                if is_reporting_rank:
                    shares.loss.add_(share.detach())
                    shares.outputs.index_copy_(0, batch.rows, numbers.detach())
                return share, 0, None  # Given three values, the schedule does not rescale the loss.

            readout, context = self._describe(batch, token_gradient)
            context.routed, context.balance_gradient = {} if counts_routing else None, balance_gradient
            result = model(
                batch.tokens[None], None, None, packed_seq_params=context, output_processor=readout
            )
            for layer, tally in (context.routed or {}).items():
                shares.routed[layer] += tally
            return result, on_last_stage

        self.gpt.train(loss_of is not None)
        pipeline = self.groups.layout.pp > 1
        get_forward_backward_func(pp_size=self.groups.layout.pp)(
            forward_step_func=forward,
            data_iterator=iter(step.micro_batches),
            model=self._wrapped,
            num_microbatches=len(step.micro_batches),
            seq_length=0,  # The stages tell each other every shape.
            micro_batch_size=1,
            forward_only=loss_of is None,
            pg_collection=groups,
            p2p_communicator=P2PCommunicator(groups.pp, self.gpt.config) if pipeline else None,
        )
        self.gpt.train()
        return shares

    def _describe(self, batch: MicroBatch, token_gradient: float | None) -> tuple[Readout, BatchContext]:
        model, has_head = self.model.architecture, self.model.head_size is not None
        readout = Readout(
            batch,
            self.groups,
            self._output_layer,
            token_gradient,
            has_head,
            bool(model.experts),
            model.logit_scale,
        )
        context = BatchContext(batch=batch, read=readout.kept)
        for rope, frequencies in self._frequencies.items():
            angles = batch.positions[:, None] * frequencies
            context.rotations[rope] = angles.cos() * rope.scale, angles.sin() * rope.scale
        return readout, context

    def _choose_backend(self) -> Backend:
        if self.runtime.backend == "torch":
            return torch_backend(self.device, self.runtime.dtype)
        from nemo_lite.backends.te_layers import te_backend

        packing = Packing.resolve(self.settings, self.groups.layout, self.device.type)
        return te_backend(packing, self.device, self.runtime, self.settings.peft.is_lora)

    @contextmanager
    def _megatron_running(self) -> Iterator[None]:
        # Megatron reuses buffers between calls, which one made in Lightning's inference mode forbids.
        try:
            with self.patches.applied(), torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise NemoLiteError(
                f"Out of memory on {self.device}. Lower data.micro_batch_tokens (or data.micro_batch_size) "
                "or data.max_length, set model.recompute=full or peft=lora, or split the model with "
                "parallel.tp, parallel.pp or parallel.cp. `nemo-lite plan` with the same overrides shows "
                "what fits."
            ) from None
