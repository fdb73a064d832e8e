"""What the engine asks of a model, and how the one made of our own layers answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import fp8_utils
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.backends.choose import choose_backend
from nemo_lite.backends.long_spans import long_spans
from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.packing import Packing, last_layer_rows
from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.config.schema import Settings
from nemo_lite.families.layers import Rope
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.across_tp import before_split_outputs
from nemo_lite.model.build import build_gpt
from nemo_lite.model.cache import CachedPass
from nemo_lite.model.chunks import layers_by_chunk
from nemo_lite.model.factory import BatchContext
from nemo_lite.model.layers import Sum
from nemo_lite.model.log_probs import OutputLayer
from nemo_lite.model.moe import balance
from nemo_lite.model.passes import Pass
from nemo_lite.model.pieces import Piece, Placement, load_weights
from nemo_lite.model.readout import Readout
from nemo_lite.parallel.groups import ProcessGroups
from nemo_lite.support import console


class Network(ABC):
    """This rank's model. It is built and called only while the engine's patches to Megatron hold."""

    module: Any  # Megatron's DDP wraps this, and its schedule runs it.
    backend: Backend
    pieces: dict[Any, list[Piece]]
    copies: set[Any]  # Parameters whose values another rank reports in our place.
    output_layer: OutputLayer

    def __init__(
        self,
        settings: Settings,
        model: TrainedModel,
        runtime: Runtime,
        groups: ProcessGroups,
        device: torch.device,
        only_scores: bool,
    ) -> None:
        self.settings, self.model, self.runtime = settings, model, runtime
        self.groups, self.device, self.only_scores = groups, device, only_scores

    @abstractmethod
    def build(self, weights: InitialWeights) -> None:
        """Set the attributes above, and load the weights."""

    @abstractmethod
    def forward(self, wrapped: Any, batch: MicroBatch, this_pass: Pass) -> Tensor:
        """Call `wrapped`, which is `module` or its DDP. The last stage gives [rows, sequences, width]."""

    @property
    @abstractmethod
    def output_weight(self) -> Any:
        """The language head's matrix, which only the last stage has. Elsewhere it is None."""

    @abstractmethod
    def report(self) -> None:
        """Say what runs, and on which kernels."""

    @abstractmethod
    def warm_up(self, batches: Iterable[MicroBatch]) -> None:
        """Have the kernels for these sizes chosen and compiled now, as each would stall a step."""

    def fitted(self, packing: Packing) -> Packing:
        """The packing, without what this model cannot take."""
        return packing

    def load(self, weights: InitialWeights) -> None:
        load_weights(self.pieces, weights)


class OwnNetwork(Network):
    """Megatron's `GPTModel`, filled with our layers."""

    def build(self, weights: InitialWeights) -> None:
        architecture, runtime, groups = self.model.architecture, self.runtime, self.groups
        packing = Packing.resolve(self.settings, groups.layout, self.device.type)
        self.backend = choose_backend(runtime, packing, self.device, self.settings.peft.is_lora)
        self.module = build_gpt(self.model, self.settings, runtime, self.backend, groups, self.only_scores)
        self._chunks = layers_by_chunk(self.module, groups.layout, groups.collection.pp.rank())
        placement = Placement(self.module, self.model, groups)
        self.pieces, self.copies = placement.pieces, placement.copies
        self.load(weights)
        self.output_layer = OutputLayer(
            self.backend,
            architecture.vocab_size,
            groups.collection.tp,
            runtime.chunk_logits,
            architecture.logit_cap,
        )
        ropes = {attention.rope for attention in architecture.attentions}
        self._frequencies = {rope: torch.tensor(rope.frequencies, device=self.device) for rope in ropes}

    def forward(self, wrapped: Any, batch: MicroBatch, this_pass: Pass) -> Tensor:
        readout, context = self._describe(batch, this_pass)
        context.routed = None if this_pass.routed is None else {}
        context.has_balance_loss = self.settings.model.router_aux_loss_coef > 0
        context.balance_gradient = this_pass.balance_gradient
        result = wrapped(batch.tokens[None], None, None, packed_seq_params=context, output_processor=readout)
        if this_pass.routed is not None and context.routed:
            tp = self.groups.collection.tp
            balance.add_tallies(this_pass.routed, context.routed, batch.uses.chunk(tp.size())[tp.rank()])
        return result

    @property
    def output_weight(self) -> Any:
        gpt = self.module
        if not gpt.post_process:
            return None
        is_tied = gpt.share_embeddings_and_output_weights
        return gpt.shared_embedding_or_output_weight() if is_tied else gpt.output_layer.weight

    def report(self) -> None:
        runtime = self.runtime
        scaling = f" ({runtime.scaling} scaling)" if runtime.scaling else ""
        labels = dict.fromkeys(layer.attention.label for layer in self.module.decoder.layers)
        console.info(
            f"Running on {runtime.device_type} ({self.groups.layout}) in {runtime.precision}{scaling}. "
            f"Back end: {self.backend.name}. Attention: {'; '.join(labels)}."
        )
        if runtime.scaling and self.model.architecture.experts:
            console.info("The routed experts stay in bf16. The other linear layers run in FP8.")

    def warm_up(self, batches: Iterable[MicroBatch]) -> None:
        layout = self.groups.layout
        # Under GTP, CP and EP a layer that ran alone would leave its peers waiting. Recomputation would fire
        # DDP's hooks.
        entangled = (
            layout.gtp * layout.cp * layout.expert_ranks > 1 or self.settings.model.recompute == "selective"
        )
        if entangled or not self.backend.tunes_for_each_size:
            return
        layers, seen = self.module.decoder.layers, set[Any]()
        one_of_each_kind = {layer.description: layer for layer in reversed(layers)}.values()
        for batch in (batch.to(self.device) for batch in batches):
            _, context = self._describe(batch, Pass())
            tokens = len(batch.tokens) // (layout.tp if layout.sequence_parallel else 1)
            attention = [(size - 1).bit_length() for size in batch.spans.sizes]
            read = 0 if context.read is None else last_layer_rows(len(context.read))
            if not seen:
                self._compile([*one_of_each_kind, layers[-1]], tokens, context)
            # The rows' lengths decide the attention kernel.
            windows = {window for window in self.model.architecture.windows if window}
            attention += [batch.spans.is_short, *(batch.spans.longest_slot > window for window in windows)]
            attention += [each for span in long_spans(batch.spans.lengths) for each in span.shape]
            for chosen, sizes in (
                (one_of_each_kind, (tokens, *attention)),
                (layers[-1:], (read,)),
            ):
                if sizes not in seen:
                    seen.add(sizes)
                    for layer in chosen:
                        self._run_on_zeros(layer, tokens, context)

    def _compile(self, layers: list[Any], tokens: int, context: BatchContext) -> None:
        if self.runtime.has_kernels and self.runtime.scaling != "delayed":  # That would remember the garbage.
            from nemo_lite.backends.kernels.ahead import compiling_only

            with compiling_only(self.device):
                for layer in dict.fromkeys(layers):
                    self._run_on_zeros(layer, tokens, context)

    def _run_on_zeros(self, layer: Any, tokens: int, context: BatchContext) -> None:
        """Forward and backward, with none of DDP's gradient hooks fired."""
        shape = tokens, 1, self.model.architecture.hidden_size
        hidden = torch.zeros(shape, dtype=self.runtime.dtype, device=self.device, requires_grad=True)
        with fp8_utils.get_fp8_context(self.module.config):
            output, _ = layer(hidden, packed_seq_params=context)
        torch.autograd.grad(output, hidden, torch.zeros_like(output))

    def _describe(self, batch: MicroBatch, this_pass: Pass) -> tuple[Readout, BatchContext]:
        model, has_head = self.model.architecture, self.model.head_size is not None
        readout = Readout(
            batch, self.groups, self.output_layer, this_pass, has_head, bool(model.experts), model.logit_scale
        )
        context = BatchContext(
            batch=batch, read=readout.kept, rotations=self._rotations(batch.positions), routes=batch.routes
        )
        if len(model.attentions) < len(model.layers):
            context.sequences = WholeSequences.of(batch.spans, self.groups.layout.cp, self.device)
        return readout, context

    def _rotations(self, positions: Tensor) -> dict[Rope, tuple[Tensor, Tensor]]:
        angles = {rope: positions[:, None] * frequencies for rope, frequencies in self._frequencies.items()}
        return {rope: (each.cos() * rope.scale, each.sin() * rope.scale) for rope, each in angles.items()}

    # Generation

    def forward_cached(self, tokens: Tensor, positions: Tensor, cache: CachedPass) -> Tensor:
        """This stage's layers, on tokens that go on from the cache. The result is before the final norm."""
        gpt, layout, pp = self.module, self.groups.layout, self.groups.collection.pp
        context = BatchContext(cache=cache, rotations=self._rotations(positions))
        shape = len(tokens) // (layout.tp if layout.sequence_parallel else 1), 1, gpt.config.hidden_size
        for chunk, layers in enumerate(self._chunks):  # In an interleaved pipeline, the stages form a ring.
            if gpt.pre_process and chunk == 0:
                hidden = gpt.embedding(input_ids=tokens[None], position_ids=None).detach()
            else:
                hidden = torch.empty(shape, dtype=self.runtime.dtype, device=self.device)
                dist.recv(hidden, group=pp, group_src=(pp.rank() - 1) % layout.pp)
            for layer in layers:
                hidden, _ = layer(hidden, packed_seq_params=context)
            hidden = torch.add(*hidden) if isinstance(hidden, Sum) else hidden
            if not (gpt.post_process and chunk == layout.vpp - 1):
                dist.send(hidden.contiguous(), group=pp, group_dst=(pp.rank() + 1) % layout.pp)
        return hidden

    def logits_function(self) -> Callable[[Tensor], Tensor]:
        """From `forward_cached`'s result on the last stage to the logits [tokens, vocabulary]."""
        gpt, scale = self.module, self.model.architecture.logit_scale
        output_layer = self.output_layer.logits_function(self.output_weight)

        def logits(hidden: Tensor) -> Tensor:
            hidden = gpt.decoder.final_layernorm(hidden).squeeze(1)
            hidden = before_split_outputs(hidden, self.groups.collection.tp, gpt.config.sequence_parallel)
            return output_layer(hidden if scale == 1 else hidden * scale)

        return logits

    @property
    def never_waits(self) -> bool:
        """Whether a step of generation waits for neither the host nor a peer, so that it can be a graph."""
        layout = self.groups.layout
        return self.runtime.has_kernels and layout.tp * layout.pp * layout.gtp * layout.expert_ranks == 1

    @cached_property
    def capture_stream(self) -> Any:
        """There is only one, as cuBLAS keeps a workspace for each stream."""
        return torch.cuda.Stream(self.device)
