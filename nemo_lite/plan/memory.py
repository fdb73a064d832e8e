"""The most bytes of tensors that a rank holds at once, which is what `max_memory_allocated` counts."""

from collections import Counter
from dataclasses import dataclass

from nemo_lite.backends.runtime import Runtime, chunk_rows
from nemo_lite.config.schema import Settings
from nemo_lite.families.table import EMBEDDING, LM_HEAD, TensorRow
from nemo_lite.families.trained import TrainedModel
from nemo_lite.parallel.layout import Layout
from nemo_lite.plan.activations import Activations, MicroBatchSizes

Items = dict[str, int]


@dataclass(frozen=True)
class Peak:
    stage: int
    items: Items

    @property
    def total(self) -> int:
        return sum(self.items.values())


def worst_stage(
    model: TrainedModel, settings: Settings, runtime: Runtime, layout: Layout, sizes: MicroBatchSizes
) -> Peak:
    activations = Activations(model, settings, runtime, layout, sizes)
    peaks = (
        Peak(stage, {name: size for name, size in items.items() if size})
        for stage in range(layout.pp)
        for items in _Stage(model, runtime, layout, stage, activations, sizes.read).moments()
    )
    return max(peaks, key=lambda peak: peak.total)


class _Stage:
    def __init__(
        self,
        model: TrainedModel,
        runtime: Runtime,
        layout: Layout,
        stage: int,
        activations: Activations,
        targets: int,
    ) -> None:
        self._model, self._runtime, self._layout, self._stage = model, runtime, layout, stage
        self._activations, self._targets = activations, targets
        self._size, self._is_lora = runtime.dtype.itemsize, model.peft.is_lora
        self._is_first, self._is_last = stage == 0, stage == layout.pp - 1
        # The run's first trial fills the pipeline with the largest micro-batch.
        self._in_flight = layout.pp - stage
        self._rows = [row for rows in model.on_stage(layout, stage).values() for row in rows]
        # These count the values on a TP rank, as GTP has gathered them.
        self._vocabulary = layout.padded_vocab(model.architecture.vocab_size) // layout.tp
        self._embedding = self._vocabulary * model.architecture.hidden_size
        self._linears: Counter[int | None] = Counter()  # The linear weights of each layer.
        for row in self._rows:
            self._linears[row.layer] += row.size // layout.tp if row.target else 0

    def moments(self) -> list[Items]:
        """What is held at each of the points where the peak can be."""
        model, layout, size = self._model, self._layout, self._size
        trained = sum(self._values(row) for row in self._rows if row.name in model.trained)
        weights = sum(map(self._values, self._rows))
        built = {"Weights": weights * size, "Gradients, in fp32": trained * 4}
        # Two moments and an fp32 master, which in an fp32 run is the weight itself.
        optimizer = trained * (8 if size == 4 else 12) // (layout.dp * layout.cp)
        state = built | {"Optimizer state": optimizer} | self._buffers()

        def activations(count: int) -> Items:
            name = "Activations" + f" of {count} micro-batches" * (count > 1)
            return {name: count * self._activations.kept(self._stage)}

        full = state | activations(self._in_flight)
        weight_gradients = 0 if self._is_lora else max(self._linears.values()) * size
        moments = [
            built | {"Weights, while DDP copies them": trained * size},
            full | {"One layer's backward pass": self._activations.in_backward() + weight_gradients},
        ]
        if self._is_last and model.head_size is None:
            moments.append(full | {"A chunk of logits": self._logits()})
        if self._is_first and EMBEDDING in model.trained:
            is_fused = self._runtime.backend == "te" and layout.gtp == 1  # it adds rows to the fp32 gradient
            dense = {"The embedding's gradient": 0 if is_fused else self._embedding * size}
            moments.append(state | activations(self._in_flight - 1) | dense)
        return moments

    def _values(self, row: TensorRow) -> int:
        """How many of a tensor's values this rank holds."""
        layout = self._layout
        if row.is_vocabulary:
            return self._embedding // layout.gtp
        return row.size // (1 if row.split is None else layout.tp) // (layout.gtp if row.target else 1)

    def _buffers(self) -> Items:
        buffers = {}
        if self._runtime.precision == "fp8":  # a byte for each value, and one for its transpose
            buffers["FP8 copies of the weights"] = 2 * self._linears.total()
        if self._layout.gtp > 1:  # for each shape of weight, a gathered one and its gradient
            embedding = self._embedding * self._size * self._is_first
            buffers["GTP's buffers"] = max(self._linears.values()) * (self._size + 4) + embedding
        return buffers

    def _logits(self) -> int:
        """See `model/log_probs.py`."""
        runtime, size, targets = self._runtime, self._size, self._targets
        output = EMBEDDING if self._model.architecture.tied else LM_HEAD
        logits = min(chunk_rows(runtime.chunk_logits, self._vocabulary), targets) * self._vocabulary
        if runtime.backend == "te":
            scratch = 0  # the kernels work in place
        elif size == 4:
            scratch = 4 * logits  # inside logsumexp
        else:  # that and an fp32 copy, or later the logits' gradient and the weight's
            scratch = max(8 * logits, (logits + self._embedding * (output in self._model.trained)) * size)
        gathered = self._embedding * (size + 4) if self._layout.gtp > 1 else 0
        hidden_gradient = targets * self._model.architecture.hidden_size * size
        return logits * size + scratch + gathered + hidden_gradient
