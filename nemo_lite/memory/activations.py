"""The bytes that a forward pass keeps for its backward pass, on one rank.

Each term is a tensor that a layer or a back end saves. Those of one number a token or a head,
such as a norm's scale, are left out.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import eq, mul

from nemo_lite.backends.runtime import LEAST_QUERY_BLOCK, SINK_COLUMNS, Runtime
from nemo_lite.batching.micro_batch import FEW_KEYS, MicroBatch
from nemo_lite.batching.packing import last_layer_rows
from nemo_lite.batching.sequences import CHUNK
from nemo_lite.config.schema import Settings
from nemo_lite.families.layers import (
    SWIGLU,
    Activation,
    Attention,
    DeltaNet,
    Experts,
    LatentAttention,
    Layer,
    Mlp,
)
from nemo_lite.families.trained import TrainedModel
from nemo_lite.parallel.layout import Layout


@dataclass(frozen=True)
class MicroBatchSizes:
    """A micro-batch's sizes on one CP rank."""

    tokens: int
    keys: int  # They outnumber the tokens where a prompt is shared, or where CP gathers them.
    keys_in_span: int  # How many keys the span of an average token has.
    longest: int  # The tokens of the longest sequence.
    read: int  # These are the targets, or with a head the sequences.
    is_rectangle: bool  # SDPA takes padded rows in one call.

    @classmethod
    def of(cls, batch: MicroBatch, has_head: bool) -> "MicroBatchSizes":
        spans = batch.spans
        _, tokens, keys = spans.sizes
        read = len(batch.last_tokens if has_head else batch.targets)
        keys_in_span = sum(queries * seen for queries, seen in spans.lengths) // tokens
        return cls(
            tokens,
            keys,
            keys_in_span,
            spans.longest_slot,
            read,
            bool(spans.padded_rows) and spans.key_index is None,
        )


class NotEstimated(Exception):
    """The model has a part whose tensors are not counted here."""


class Activations:
    def __init__(
        self,
        model: TrainedModel,
        settings: Settings,
        runtime: Runtime,
        layout: Layout,
        sizes: MicroBatchSizes,
    ) -> None:
        self._model, self._runtime, self._layout, self._sizes = model.architecture, runtime, layout, sizes
        self._is_selective, self._size = settings.model.recompute == "selective", runtime.dtype.itemsize
        stages = [layout.layers_of(stage, self._model.depth) for stage in range(layout.pp)]
        firsts = [layers[: settings.model.recomputed_layers(len(layers))] for layers in stages]
        self._recomputed = set(chain.from_iterable(firsts))
        # By the time that a layer is recomputed, any later ones that were not have freed as much as it needs.
        self._recomputes_at_peak = any(map(eq, firsts, stages)) or (layout.vpp > 1 and any(firsts))
        self._has_balance_loss = settings.model.router_aux_loss_coef > 0
        self._is_lora, self._rank = model.peft.is_lora, model.peft.rank
        self._adapted = model.adapters_per_linear
        self._fuses_norms = runtime.fuses_norms(settings, model.architecture, layout)
        self._split = layout.tp if layout.sequence_parallel else 1
        for layer in self._model.layers:
            for part in (layer.attention, layer.mlp):
                if type(part) not in (Attention, LatentAttention, DeltaNet, Mlp, Experts):
                    raise NotEstimated(f"a layer with {type(part).__name__}")
                if isinstance(part, DeltaNet) and not (runtime.has_kernels and self._size == 2):
                    raise NotEstimated("Gated DeltaNet in plain torch")

    def in_flight(self, stage: int) -> int:
        """The most that a pipeline stage keeps at once, of all its micro-batches."""
        chunks = [self._chunk(layers) for layers in self._layout.chunks_of(stage, self._model.depth)]
        return max(sum(map(mul, counts, chunks)) for counts in self._layout.in_flight(stage))

    def kept(self, stage: int) -> int:
        """What a pipeline stage keeps of one micro-batch."""
        return sum(map(self._chunk, self._layout.chunks_of(stage, self._model.depth)))

    def _chunk(self, layers: range) -> int:
        sizes, model = self._sizes, self._model
        *earlier, last = layers
        kept = self._angles + sum(self._layer(index, sizes.tokens) for index in earlier)
        if layers.stop < model.depth:
            return kept + self._layer(last, sizes.tokens) + self._hidden(sizes.tokens) * self._size
        # After the last attention only the tokens that are read go on, unless SP or the routers need them
        # all.
        keeps_all = self._layout.sequence_parallel or model.experts
        read = sizes.tokens if keeps_all else last_layer_rows(sizes.read)
        sources = sizes.read if keeps_all else read  # A slice keeps its whole tensor.
        readout = self._norm(self._hidden(read)) + sources * model.hidden_size * self._size
        return kept + self._layer(last, read) + readout

    @cached_property
    def _angles(self) -> int:
        ropes = {each.rope for each in self._model.attentions}
        return sum(self._sizes.tokens * len(rope.frequencies) * 8 for rope in ropes)

    @cached_property
    def in_backward(self) -> int:
        """What the largest layer's backward pass adds: what it recomputes, and its widest gradients."""
        return max(map(self._backward, set(self._model.layers)))

    def _backward(self, layer: Layer) -> int:
        tokens = self._sizes.tokens
        recomputed = self._mlp(layer.mlp, tokens) if self._is_selective or self._recomputes_at_peak else 0
        if self._recomputes_at_peak:
            recomputed += self._attention(layer.attention) + self._joining(layer, tokens)
        hidden, mlp = self._model.hidden_size, layer.mlp
        if isinstance(mlp, Mlp):
            return recomputed + 2 * tokens * (mlp.width // self._layout.tp + hidden) * self._size
        arriving, rows = self._expert_rows(mlp, tokens)
        # The gate and up are made again if they were not kept. The tokens that arrive have a gradient
        # before the experts and one after them, and those that are gathered come again.
        gathers = self._layout.gathers_for_experts(mlp.chosen)
        inner = (3 if gathers else 1) * mlp.width // self._layout.expert_tp
        return recomputed + (rows * (hidden + inner) + (2 + gathers) * arriving * hidden) * self._size

    def _layer(self, index: int, mlp_tokens: int) -> int:
        layer, tokens, hidden = self._model.layers[index], self._sizes.tokens, self._hidden(mlp_tokens)
        if index in self._recomputed:
            return self._hidden(tokens) * self._size
        joining = self._joining(layer, mlp_tokens)
        if not self._is_selective:
            return self._attention(layer.attention) + self._mlp(layer.mlp, mlp_tokens) + joining
        context = self._input(tokens * self._mixed_width(layer.attention), "attention.out")
        # A norm that is fused into the MLP's first linear layer is recomputed with it.
        norm = 0 if self._fuses_norms else self._norm(hidden)
        attention = self._before_attention() + self._projected(layer.attention) + context
        return attention + norm + hidden * self._size + joining

    def _joining(self, layer: Layer, mlp_tokens: int) -> int:
        """The norms that close the two branches keep their inputs."""
        return self._norm(self._hidden(self._sizes.tokens + mlp_tokens)) if layer.has_closing_norms else 0

    def _mixed_width(self, attention: Attention | DeltaNet) -> int:
        """The values of a token that go into the attention's last linear layer, on this TP rank."""
        if isinstance(attention, DeltaNet):
            return attention.qkv_widths[2] // self._layout.tp
        return attention.heads * attention.value_dim // self._layout.tp

    def _projected(self, attention: Attention | DeltaNet) -> int:
        return self._sizes.tokens * sum(attention.projections.values()) // self._layout.tp * self._size

    def _before_attention(self) -> int:
        hidden = self._hidden(self._sizes.tokens)
        narrow = self._narrow(self._sizes.tokens, "attention.qkv", "attention.out")
        return self._norm(hidden) + self._input(hidden, "attention.qkv") + narrow

    def _attention(self, attention: Attention | DeltaNet) -> int:
        inside = self._delta_net(attention) if isinstance(attention, DeltaNet) else self._heads(attention)
        latents = self._latents(attention) if isinstance(attention, LatentAttention) else 0
        return self._before_attention() + inside + latents

    def _latents(self, attention: LatentAttention) -> int:
        """Every TP rank normalizes and expands the latents of all tokens."""
        tokens, ranks = self._sizes.tokens, {"q": attention.query_rank, "kv": attention.latent_dim}
        widths = {f"attention.{name}_up": rank for name, rank in ranks.items() if rank}
        inputs = sum(
            self._norm(tokens * width) + self._input(tokens * width, up) for up, width in widths.items()
        )
        return inputs + self._narrow(tokens, *widths)

    def _heads(self, attention: Attention) -> int:
        sizes, runtime, tp = self._sizes, self._runtime, self._layout.tp
        # torch's attention kernels need keys and values of one size, so the narrower are padded.
        is_padded = not runtime.has_kernels
        both = attention.head_dim, attention.value_dim
        size = max(both) if is_padded else sum(both) // 2
        query, key = attention.heads // tp * size, attention.local_kv_heads(tp) * size
        queries = sizes.tokens * self._mixed_width(attention)
        if runtime.device_type == "cpu" or runtime.precision == "fp32":
            # SDPA gets as many queries as keys, and keys and values repeated for each head. Its spans'
            # outputs are joined in a copy.
            core, is_copied = 4 * sizes.keys * query, not sizes.is_rectangle
            if attention.scores.has_sinks:  # The heads are widened, and the result is cut out in a copy.
                core, is_copied = core + 4 * sizes.keys * query * SINK_COLUMNS // attention.head_dim, True
            if (window := attention.scores.window) and window < sizes.longest:
                # Each block of queries has a mask over the keys that it sees.
                core += sizes.tokens * min(sizes.keys_in_span, window + max(window, LEAST_QUERY_BLOCK))
        else:
            # Transformer Engine passes long rows' keys round the CP ranks, and each keeps only its own.
            is_ring = runtime.backend == "te" and self._layout.cp > 1 and sizes.keys_in_span > FEW_KEYS
            keys = sizes.tokens if is_ring else sizes.keys
            core = 2 * sizes.tokens * query + 2 * keys * key
            is_copied = runtime.precision == "fp8" and not self._is_lora
        is_copied |= is_padded and attention.value_dim < size
        if attention.is_gated:  # The gate's sigmoid is kept, and so is the output that it multiplies.
            core, is_copied = core + queries * (1 + is_copied), True
        norms = self._norm(sizes.keys * key) if attention.value_norm else 0
        if attention.qk_norm and runtime.has_kernels:  # That kernel keeps the whole projection.
            norms += sizes.tokens * (query + 2 * key) * self._size
        elif attention.qk_norm:
            norms += self._norm(sizes.tokens * (query + key))
        # The next linear layer's input is otherwise the kernel's output, which is kept already.
        return core * self._size + norms + (self._input(queries, "attention.out") if is_copied else 0)

    def _delta_net(self, net: DeltaNet) -> int:
        sizes, tp = self._sizes, self._layout.tp
        qkv, mixed = sum(net.qkv_widths) // tp, sizes.tokens * self._mixed_width(net)
        whole = sizes.keys if self._layout.cp == 1 else sizes.tokens
        is_rearranged = self._layout.cp > 1 or sizes.keys > sizes.tokens
        # The rule keeps its inputs, and the solution of each chunk's triangular system.
        rule = whole * (qkv * (1 + is_rearranged) + CHUNK * net.value_heads // tp)
        return self._projected(net) + (rule + mixed) * self._size + self._input(mixed, "attention.out")

    def _mlp(self, mlp: Mlp | Experts, tokens: int) -> int:
        inside = self._dense(mlp, tokens, "mlp") if isinstance(mlp, Mlp) else self._experts(mlp, tokens)
        return self._norm(self._hidden(tokens)) + inside

    def _glu(self, activation: Activation, inner: int) -> int:
        """The kernel keeps only the gate and up, and torch also the results of its steps between."""
        steps = 0 if self._runtime.has_kernels else 1 if activation == SWIGLU else 5
        clamped = 0 if self._runtime.has_kernels or activation.limit is None else 2
        return (2 + steps + clamped) * inner * self._size

    def _dense(self, mlp: Mlp, tokens: int, path: str) -> int:
        inner, linears = tokens * mlp.width // self._layout.tp, (f"{path}.gate_up", f"{path}.down")
        inputs = self._input(self._hidden(tokens), linears[0]) + self._input(inner, linears[1])
        return self._glu(mlp.activation, inner) + inputs + self._narrow(tokens, *linears)

    def _expert_rows(self, experts: Experts, tokens: int) -> tuple[int, int]:
        """The hidden states that arrive at this rank's experts, and the rows that they have room for."""
        layout, own = self._layout, tokens // self._split
        if layout.expert_ranks == 1 or layout.gathers_for_experts(experts.chosen):
            arriving = own * layout.expert_ranks
            return arriving, arriving * min(experts.chosen, experts.count // layout.ep)
        # With an even load, a rank receives as many rows as it sends.
        return own * experts.chosen * layout.expert_tp, own * experts.chosen * layout.expert_tp

    def _experts(self, experts: Experts, tokens: int) -> int:
        (arriving, rows), layout = self._expert_rows(experts, tokens), self._layout
        own, gathers = self._hidden(tokens), layout.gathers_for_experts(experts.chosen)
        kept, narrow = own, 0
        if not gathers:
            kept += rows * 2 * experts.width // layout.expert_tp
            narrow = self._narrow(rows, "mlp.experts.gate_up")
        if layout.expert_ranks > 1 and not gathers:
            kept += arriving * self._model.hidden_size
        if experts.shared is not None and not experts.has_own_norms:  # It keeps the same input.
            kept -= self._input(own, "mlp.shared.gate_up") // self._size
        kept += self._hidden(tokens) if experts.shared_is_gated else 0
        if experts.has_own_norms:  # The router has an input of its own, and two norms close the branches.
            kept += 3 * self._norm(self._hidden(tokens)) // self._size
        if ranks := self._rank * self._adapted["mlp.experts.gate_up"]:  # The adapters' B, spread out.
            kept += experts.count // layout.ep * ranks * 2 * experts.width // layout.expert_tp
        if self._adapted["mlp.experts.down"]:
            kept += experts.count // layout.ep * self._rank * self._model.hidden_size
        scores_and_order = tokens // self._split * experts.chosen * 24 + rows * 28
        if experts.routing.scores != "softmax" or not experts.routing.renormalizes or self._has_balance_loss:
            kept += tokens // self._split * experts.count * 4 // self._size  # These are all scores.
        shared = self._dense(experts.shared, tokens, "mlp.shared") if experts.shared else 0
        return kept * self._size + scores_and_order + shared + narrow

    def _hidden(self, tokens: int) -> int:
        """The values of a hidden state, which SP splits."""
        return tokens * self._model.hidden_size // self._split

    def _norm(self, values: int) -> int:
        """A GPU's fused norm keeps its input. A CPU's works in fp32, and a trained one keeps its output."""
        if self._runtime.device_type == "cpu":
            return values * (4 if self._is_lora else 8)
        return values * self._size

    def _input(self, values: int, linear: str) -> int:
        """A linear layer keeps its input only for a weight's or an adapter's gradient."""
        if self._is_lora:
            return values * self._size * (linear in self._adapted)
        return values * (1 if self._runtime.precision == "fp8" else self._size)

    def _narrow(self, tokens: int, *linears: str) -> int:
        """The outputs of LoRA's A factors."""
        return tokens * self._rank * self._size * sum(self._adapted[name] for name in linears)
