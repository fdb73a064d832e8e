"""The bytes that a forward pass keeps for its backward pass, on one rank.

Each term is a tensor that `model/layers.py` or a back end saves. Those of one number a token or a head,
such as a norm's scale, are left out.
"""

from dataclasses import dataclass

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.packing import last_layer_rows
from nemo_lite.families.trained import adapted_projections
from nemo_lite.parallel.layout import Layout
from nemo_lite.training.prepared_run import PreparedRun


@dataclass(frozen=True)
class Load:
    """A micro-batch's sizes on one CP rank."""

    tokens: int
    keys: int  # more than the tokens where a prompt is shared or CP gathers them
    mask: int  # the entries of SDPA's masks, which spans with more keys than queries need
    read: int  # targets, or with a head sequences
    is_rectangle: bool  # padded rows, which SDPA takes in one call

    @classmethod
    def of(cls, batch: MicroBatch, has_head: bool) -> "Load":
        attending = batch.attending
        _, tokens, keys = attending.sizes
        mask = sum(queries * seen for queries, seen in attending.spans if queries != seen)
        read = len(batch.last_tokens if has_head else batch.target_tokens)
        return cls(tokens, keys, mask, read, bool(attending.padded_rows) and attending.key_index is None)


class Activations:
    def __init__(self, prepared: PreparedRun, runtime: Runtime, layout: Layout, load: Load) -> None:
        model, peft = prepared.architecture, prepared.settings.peft
        self._model, self._runtime, self._layout, self._load = model, runtime, layout, load
        self._recompute, self._size = prepared.settings.model.recompute, runtime.dtype.itemsize
        self._is_lora, self._rank = peft.is_lora, peft.rank
        self._adapted = adapted_projections(model, peft) if self._is_lora else []
        self._fuses_norms = runtime.fuses_norms(prepared.settings, model, layout)
        self._split = layout.tp if layout.sequence_parallel else 1
        # Widths on this TP rank.
        self._query = model.heads * model.head_dim // layout.tp
        self._key = model.kv_heads * model.head_dim // layout.tp
        self._ffn = model.ffn_size // layout.tp

    def kept(self, is_last_stage: bool) -> int:
        """By a pipeline stage, for one micro-batch."""
        load, layers = self._load, self._model.layers // self._layout.pp
        rope = load.tokens * self._model.head_dim * 4
        if not is_last_stage:
            return rope + layers * self._layer(load.tokens) + self._hidden(load.tokens) * self._size
        # After the last attention only the tokens that are read go on, unless SP needs equal parts.
        read = load.tokens if self._layout.sequence_parallel else last_layer_rows(load.read)
        sources = load.read if self._layout.sequence_parallel else read  # a slice keeps its whole tensor
        readout = self._norm(self._hidden(read)) + sources * self._model.hidden_size * self._size
        return rope + (layers - 1) * self._layer(load.tokens) + self._layer(read) + readout

    def in_backward(self) -> int:
        """What one layer's backward pass adds: the part that it recomputes, and its widest gradients."""
        tokens = self._load.tokens
        recomputed = {
            "none": 0,
            "selective": self._mlp(tokens),
            "full": self._attention() + self._mlp(tokens),
        }[self._recompute]
        return recomputed + 2 * tokens * (self._ffn + self._model.hidden_size) * self._size

    def _layer(self, mlp_tokens: int) -> int:
        tokens, hidden = self._load.tokens, self._hidden(mlp_tokens)
        if self._recompute == "full":
            return self._hidden(tokens) * self._size
        if self._recompute == "none":
            return self._attention() + self._mlp(mlp_tokens)
        qkv = tokens * (self._query + 2 * self._key) * self._size
        context = self._input(tokens * self._query, "o_proj")
        # A norm that is fused into the MLP's first linear is recomputed with it.
        norm = 0 if self._fuses_norms else self._norm(hidden)
        return self._before_attention() + qkv + context + norm + hidden * self._size

    def _before_attention(self) -> int:
        tokens = self._load.tokens
        hidden = self._hidden(tokens)
        qk_norm = self._norm(tokens * (self._query + self._key)) if self._model.family.qk_norm else 0
        projections = self._input(hidden, "q_proj", "k_proj", "v_proj")
        return self._norm(hidden) + projections + qk_norm + self._narrow(tokens, "self_attn")

    def _attention(self) -> int:
        load, runtime = self._load, self._runtime
        queries = load.tokens * self._query
        if runtime.device_type == "cpu" or runtime.precision == "fp32":
            # SDPA gets keys and values repeated for each head, and its spans' outputs are joined in a copy.
            core = 2 * queries + 2 * load.keys * self._query + load.mask
            is_copied = not load.is_rectangle
        else:
            # Transformer Engine passes the keys round the CP ranks, and each keeps only its own.
            keys = load.tokens if runtime.backend == "te" and self._layout.cp > 1 else load.keys
            core = 2 * queries + 2 * keys * self._key
            is_copied = runtime.precision == "fp8" and not self._is_lora
        # The next linear layer's input is otherwise the kernel's output, which is kept already.
        projection = self._input(queries, "o_proj") if is_copied else 0
        return self._before_attention() + core * self._size + projection

    def _mlp(self, tokens: int) -> int:
        hidden, inner = self._hidden(tokens), tokens * self._ffn
        swiglu = (2 if self._runtime.backend == "te" else 3) * inner * self._size  # torch keeps the SiLU too
        inputs = self._input(hidden, "gate_proj", "up_proj") + self._input(inner, "down_proj")
        return self._norm(hidden) + swiglu + inputs + self._narrow(tokens, "mlp")

    def _hidden(self, tokens: int) -> int:
        """The values of a hidden state, which SP splits."""
        return tokens * self._model.hidden_size // self._split

    def _norm(self, values: int) -> int:
        """A GPU's fused norm keeps its input. A CPU's works in fp32, and a trained one keeps its output."""
        if self._runtime.device_type == "cpu":
            return values * (4 if self._is_lora else 8)
        return values * self._size

    def _input(self, values: int, *projections: str) -> int:
        """A linear layer keeps its input only for a weight's or an adapter's gradient."""
        if self._is_lora:
            return values * self._size * any(name.endswith(projections) for name in self._adapted)
        return values * (1 if self._runtime.precision == "fp8" else self._size)

    def _narrow(self, tokens: int, part: str) -> int:
        """The outputs of LoRA's A factors."""
        return tokens * self._rank * self._size * sum(name.startswith(part) for name in self._adapted)
