"""The bytes that a forward pass keeps for its backward pass, on one rank.

Each term is a tensor that a layer or a back end saves. Those of one number a token or a head,
such as a norm's scale, are left out.
"""

from collections import Counter
from dataclasses import dataclass

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.packing import last_layer_rows
from nemo_lite.config.schema import Settings
from nemo_lite.families.layers import Attention, Experts, Layer, Mlp
from nemo_lite.families.trained import TrainedModel
from nemo_lite.parallel.layout import Layout


@dataclass(frozen=True)
class MicroBatchSizes:
    """A micro-batch's sizes on one CP rank."""

    tokens: int
    keys: int  # more than the tokens where a prompt is shared or CP gathers them
    mask: int  # the entries of SDPA's masks, which spans with more keys than queries need
    read: int  # targets, or with a head sequences
    is_rectangle: bool  # padded rows, which SDPA takes in one call

    @classmethod
    def of(cls, batch: MicroBatch, has_head: bool) -> "MicroBatchSizes":
        spans = batch.spans
        _, tokens, keys = spans.sizes
        mask = sum(queries * seen for queries, seen in spans.lengths if queries != seen)
        read = len(batch.last_tokens if has_head else batch.target_tokens)
        return cls(tokens, keys, mask, read, bool(spans.padded_rows) and spans.key_index is None)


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
        self._recompute, self._size = settings.model.recompute, runtime.dtype.itemsize
        self._is_lora, self._rank = model.peft.is_lora, model.peft.rank
        # How many projections of each linear layer have an adapter, which is the same in all layers that have
        # it.
        adapted = {(row.parameter.removesuffix(".weight"), row.target) for row in model.adapted}
        self._adapted = Counter(module for module, _ in adapted)
        self._fuses_norms = runtime.fuses_norms(settings, model.architecture, layout)
        self._split = layout.tp if layout.sequence_parallel else 1
        for layer in self._model.layers:
            for part in (layer.attention, layer.mlp):
                if type(part) not in (Attention, Mlp, Experts):
                    raise NotEstimated(f"a layer with {type(part).__name__}")

    def kept(self, stage: int) -> int:
        """What a pipeline stage keeps of one micro-batch."""
        sizes, model = self._sizes, self._model
        *earlier, last = (model.layers[index] for index in self._layout.layers_of(stage, len(model.layers)))
        kept = sum(
            sizes.tokens * len(rope.frequencies) * 8 for rope in {x.attention.rope for x in model.layers}
        )
        kept += sum(self._layer(layer, sizes.tokens) for layer in earlier)
        if stage < self._layout.pp - 1:
            return kept + self._layer(last, sizes.tokens) + self._hidden(sizes.tokens) * self._size
        # After the last attention only the tokens that are read go on, unless SP or the routers need them
        # all.
        keeps_all = self._layout.sequence_parallel or model.experts
        read = sizes.tokens if keeps_all else last_layer_rows(sizes.read)
        sources = sizes.read if keeps_all else read  # A slice keeps its whole tensor.
        readout = self._norm(self._hidden(read)) + sources * model.hidden_size * self._size
        return kept + self._layer(last, read) + readout

    def in_backward(self) -> int:
        """What the largest layer's backward pass adds: what it recomputes, and its widest gradients."""
        return max(map(self._backward, set(self._model.layers)))

    def _backward(self, layer: Layer) -> int:
        tokens = self._sizes.tokens
        recomputed = 0 if self._recompute == "none" else self._mlp(layer.mlp, tokens)
        if self._recompute == "full":
            recomputed += self._attention(layer.attention)
        hidden, mlp = self._model.hidden_size, layer.mlp
        if isinstance(mlp, Mlp):
            return recomputed + 2 * tokens * (mlp.width // self._layout.tp + hidden) * self._size
        # The rows' gradient exists twice, and twice more while it is exchanged or an adapter adds to it.
        copies = 1 + (self._layout.expert_ranks > 1 or self._is_lora)
        inner = 2 * mlp.width // self._layout.expert_tp
        return recomputed + self._expert_rows(mlp, tokens) * (copies * hidden + inner) * self._size

    def _layer(self, layer: Layer, mlp_tokens: int) -> int:
        tokens, hidden = self._sizes.tokens, self._hidden(mlp_tokens)
        if self._recompute == "full":
            return self._hidden(tokens) * self._size
        if self._recompute == "none":
            return self._attention(layer.attention) + self._mlp(layer.mlp, mlp_tokens)
        query, key = self._widths(layer.attention)
        qkv = tokens * (query + 2 * key) * self._size
        context = self._input(tokens * query, "attention.out")
        # A norm that is fused into the MLP's first linear layer is recomputed with it.
        norm = 0 if self._fuses_norms else self._norm(hidden)
        return self._before_attention(layer.attention) + qkv + context + norm + hidden * self._size

    def _widths(self, attention: Attention) -> tuple[int, int]:
        """The values of a token's queries, and of its keys, on this TP rank."""
        tp = self._layout.tp
        return attention.heads * attention.head_dim // tp, attention.kv_heads * attention.head_dim // tp

    def _before_attention(self, attention: Attention) -> int:
        tokens = self._sizes.tokens
        hidden = self._hidden(tokens)
        query, key = self._widths(attention)
        # The kernel that normalizes queries and keys keeps the whole projection.
        normed = (
            tokens * (query + 2 * key) * self._size
            if self._runtime.has_kernels
            else self._norm(tokens * (query + key))
        )
        qk_norm = normed if attention.qk_norm and self._recompute != "selective" else 0
        narrow = self._narrow(tokens, "attention.qkv", "attention.out")
        return self._norm(hidden) + self._input(hidden, "attention.qkv") + qk_norm + narrow

    def _attention(self, attention: Attention) -> int:
        sizes, runtime, (query, key) = self._sizes, self._runtime, self._widths(attention)
        queries = sizes.tokens * query
        if runtime.device_type == "cpu" or runtime.precision == "fp32":
            # SDPA gets keys and values repeated for each head, and its spans' outputs are joined in a copy.
            core = 2 * queries + 2 * sizes.keys * query + sizes.mask
            is_copied = not sizes.is_rectangle
        else:
            # Transformer Engine passes the keys round the CP ranks, and each keeps only its own.
            keys = sizes.tokens if runtime.backend == "te" and self._layout.cp > 1 else sizes.keys
            core = 2 * queries + 2 * keys * key
            is_copied = runtime.precision == "fp8" and not self._is_lora
        # The next linear layer's input is otherwise the kernel's output, which is kept already.
        projection = self._input(queries, "attention.out") if is_copied else 0
        return self._before_attention(attention) + core * self._size + projection

    def _mlp(self, mlp: Mlp | Experts, tokens: int) -> int:
        inside = self._dense(mlp, tokens, "mlp") if isinstance(mlp, Mlp) else self._experts(mlp, tokens)
        return self._norm(self._hidden(tokens)) + inside

    def _dense(self, mlp: Mlp, tokens: int, path: str) -> int:
        inner, linears = tokens * mlp.width // self._layout.tp, (f"{path}.gate_up", f"{path}.down")
        swiglu = (2 if self._runtime.has_kernels else 3) * inner * self._size  # torch keeps the SiLU too.
        inputs = self._input(self._hidden(tokens), linears[0]) + self._input(inner, linears[1])
        return swiglu + inputs + self._narrow(tokens, *linears)

    def _expert_rows(self, experts: Experts, tokens: int) -> int:
        """With an even load, a rank receives as many rows as it sends."""
        return tokens // self._split * experts.chosen * self._layout.expert_tp

    def _experts(self, experts: Experts, tokens: int) -> int:
        rows, linears = self._expert_rows(experts, tokens), ("mlp.experts.gate_up", "mlp.experts.down")
        inner = rows * experts.width // self._layout.expert_tp
        kept = (2 if self._runtime.has_kernels else 4) * inner  # torch keeps the SiLU and its product too.
        for linear, inputs in zip(linears, (rows * self._model.hidden_size, inner), strict=True):
            kept += inputs if not self._is_lora or linear in self._adapted else 0
        if experts.shared is None and not self._is_lora:  # A shared expert keeps the router's input anyway.
            kept += self._hidden(tokens)
        kept += self._hidden(tokens) if experts.shared_is_gated else 0
        scores = tokens // self._split * experts.count * 4
        shared = self._dense(experts.shared, tokens, "mlp.shared") if experts.shared else 0
        return kept * self._size + scores + shared + self._narrow(rows, *linears)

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
