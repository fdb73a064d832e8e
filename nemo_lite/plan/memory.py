"""The most bytes of tensors that a rank holds at once, which is what `max_memory_allocated` counts."""

import math
from dataclasses import dataclass

from nemo_lite.backends.runtime import Runtime, chunk_rows
from nemo_lite.families.architecture import EMBEDDING, LM_HEAD, SCORE
from nemo_lite.parallel.layout import Layout
from nemo_lite.plan.activations import Activations, Load
from nemo_lite.training.prepared_run import PreparedRun

Items = dict[str, int]


@dataclass(frozen=True)
class Peak:
    stage: int
    items: Items

    @property
    def total(self) -> int:
        return sum(self.items.values())


def worst_stage(prepared: PreparedRun, runtime: Runtime, layout: Layout, load: Load) -> Peak:
    """A stage in the middle holds less than the first, so only the two ends are looked at."""
    peaks = (
        Peak(stage, {name: size for name, size in items.items() if size})
        for stage in sorted({0, layout.pp - 1})
        for items in _Stage(prepared, runtime, layout, load, stage).moments()
    )
    return max(peaks, key=lambda peak: peak.total)


class _Stage:
    def __init__(
        self, prepared: PreparedRun, runtime: Runtime, layout: Layout, load: Load, stage: int
    ) -> None:
        model = prepared.architecture
        self._prepared, self._runtime, self._layout, self._load = prepared, runtime, layout, load
        self._size, self._is_lora = runtime.dtype.itemsize, prepared.settings.peft.is_lora
        self._is_first, self._is_last = stage == 0, stage == layout.pp - 1
        # The run's first trial fills the pipeline with the largest micro-batch.
        self._in_flight = layout.pp - stage
        self._activations = Activations(prepared, runtime, layout, load)
        self._output = SCORE if prepared.task.has_head else EMBEDDING if model.tied else LM_HEAD
        # Values on a TP rank, as GTP has gathered them.
        self._vocabulary = layout.padded_vocab(model.vocab_size) // layout.tp
        self._embedding = self._vocabulary * model.hidden_size
        self._linears = sum(map(math.prod, model.projections().values())) // layout.tp

    def moments(self) -> list[Items]:
        """What is held at each of the points where the peak can be."""
        prepared, layout, size = self._prepared, self._layout, self._size
        trained = self._values(prepared.trained)
        weights = self._values(prepared.architecture.shapes(prepared.head_size) | prepared.trained)
        built = {"Weights": weights * size, "Gradients, in fp32": trained * 4}
        # Two moments and an fp32 master, which in an fp32 run is the weight itself.
        optimizer = trained * (8 if size == 4 else 12) // (layout.dp * layout.cp)
        state = built | {"Optimizer state": optimizer} | self._buffers()

        def activations(count: int) -> Items:
            name = "Activations" + f" of {count} micro-batches" * (count > 1)
            return {name: count * self._activations.kept(self._is_last)}

        full = state | activations(self._in_flight)
        weight_gradients = 0 if self._is_lora else self._linears * size
        moments = [
            built | {"Weights, while DDP copies them": trained * size},
            full | {"One layer's backward pass": self._activations.in_backward() + weight_gradients},
        ]
        if self._is_last and not prepared.task.has_head:
            moments.append(full | {"A chunk of logits": self._logits()})
        if self._is_first and EMBEDDING in prepared.trained:
            is_fused = self._runtime.backend == "te" and layout.gtp == 1  # it adds rows to the fp32 gradient
            dense = {"The embedding's gradient": 0 if is_fused else self._embedding * size}
            moments.append(state | activations(self._in_flight - 1) | dense)
        return moments

    def _values(self, shapes: dict[str, tuple[int, ...]]) -> int:
        """How many of these tensors' values this rank holds. All layers are alike."""
        layout = self._layout
        layer = sum(
            math.prod(shape) // self._shards(name)
            for name, shape in shapes.items()
            if name.startswith("model.layers.0.")
        )
        # A set, as a tied weight is one tensor on a stage that is both ends, and two in a pipeline.
        ends = {*[EMBEDDING] * self._is_first, *[self._output, "model.norm.weight"] * self._is_last}
        return layer * self._prepared.architecture.layers // layout.pp + sum(
            self._embedding // layout.gtp if name in (EMBEDDING, LM_HEAD) else math.prod(shapes[name])
            for name in ends & shapes.keys()
        )

    def _shards(self, name: str) -> int:
        if ".lora_" in name:  # TP splits B where it splits the outputs, and A where the inputs
            splits_inputs = ".o_proj." in name or ".down_proj." in name
            return self._layout.tp if splits_inputs == (".lora_A." in name) else 1
        if name.endswith("_proj.weight"):
            return self._layout.tp * self._layout.gtp
        return self._layout.tp if name.endswith(".bias") else 1

    def _buffers(self) -> Items:
        buffers = {}
        if self._runtime.precision == "fp8":  # a byte for each value, and one for its transpose
            layers = self._prepared.architecture.layers // self._layout.pp
            buffers["FP8 copies of the weights"] = 2 * layers * self._linears
        if self._layout.gtp > 1:  # for each shape of weight, a gathered one and its gradient
            embedding = self._embedding * self._size * self._is_first
            buffers["GTP's buffers"] = self._linears * (self._size + 4) + embedding
        return buffers

    def _logits(self) -> int:
        """See `model/log_probs.py`."""
        runtime, size, targets = self._runtime, self._size, self._load.read
        logits = min(chunk_rows(runtime.chunk_logits, self._vocabulary), targets) * self._vocabulary
        if runtime.backend == "te":
            scratch = 0  # the kernels work in place
        elif size == 4:
            scratch = 4 * logits  # inside logsumexp
        else:  # that and an fp32 copy, or later the logits' gradient and the weight's
            scratch = max(
                8 * logits, (logits + self._embedding * (self._output in self._prepared.trained)) * size
            )
        gathered = self._embedding * (size + 4) if self._layout.gtp > 1 else 0
        hidden_gradient = targets * self._prepared.architecture.hidden_size * size
        return logits * size + scratch + gathered + hidden_gradient
