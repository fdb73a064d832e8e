"""The most bytes of tensors that a rank holds at once, which is what `max_memory_allocated` counts."""

import math
from collections import Counter
from dataclasses import dataclass

from nemo_lite.backends.runtime import Runtime, chunk_rows
from nemo_lite.batching.micro_batch import build_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.batching.targets import TokenTerms
from nemo_lite.config.schema import Settings
from nemo_lite.data.example import Example
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import TensorRow
from nemo_lite.families.trained import TrainedModel
from nemo_lite.generation.pages import SHARE_FOR_THE_CACHE, cache_bytes
from nemo_lite.hf import nf4
from nemo_lite.memory.activations import Activations, MicroBatchSizes
from nemo_lite.parallel.layout import Layout

Items = dict[str, int]


@dataclass(frozen=True)
class Peak:
    stage: int
    items: Items
    resting: int  # What the fullest stage holds between two steps. The cache of generation takes the rest.

    @property
    def total(self) -> int:
        return sum(self.items.values())


@dataclass(frozen=True)
class Beside:
    """What a run holds beside the model that it trains."""

    has_reference: bool = False  # For tokens that become known only as it runs.
    longest_generated: int = 0  # A prompt and its reply.
    teacher: tuple[TrainedModel, Settings] | None = None
    # Those of a rank in one step. The teacher's hidden states for them wait for the student.
    targets: int = 0
    reward_values: int = 0  # The reward models' weights on a rank.


def reply_cache(model: Architecture, runtime: Runtime, layout: Layout, tokens: int) -> int:
    """The cache of one reply. With its prompt it has so many tokens."""
    token_bytes, seat_bytes = cache_bytes(model, layout, runtime.dtype.itemsize)
    return seat_bytes + sum(
        size * min(tokens, kind.scores.window or tokens) for kind, size in token_bytes.items()
    )


def _worst_stage(
    model: TrainedModel,
    settings: Settings,
    runtime: Runtime,
    layout: Layout,
    sizes: MicroBatchSizes,
    beside: Beside,
) -> Peak:
    activations, moments, resting = Activations(model, settings, runtime, layout, sizes), [], 0
    for number in range(layout.pp):
        stage = _Stage(model, runtime, layout, number, settings)
        briefly, teachers_logits = [], 0
        others = {"The reward models": beside.reward_values * runtime.dtype.itemsize}
        if beside.has_reference:
            is_shared = settings.peft.is_lora and settings.model.reference is None
            others["The reference model"] = stage.trained_bytes if is_shared else stage.weight_bytes
        if beside.teacher is not None:
            its_model, its_settings = beside.teacher
            teacher = _Stage(its_model, runtime, layout, number, its_settings)
            width = its_model.architecture.hidden_size * runtime.dtype.itemsize * (number == layout.pp - 1)
            others |= {
                "The teacher": teacher.weight_bytes,
                "The teacher's hidden states": beside.targets * width,
            }
            its_layer = Activations(its_model, its_settings, runtime, layout, sizes).in_backward
            briefly.append({"One layer of the teacher": its_layer})
            teachers_logits = stage.logit_bytes(sizes.read)
        state = stage.state | others
        if beside.longest_generated:
            least = reply_cache(model.architecture, runtime, layout, beside.longest_generated)
            briefly.append({"The cache of the longest reply": int(least / SHARE_FOR_THE_CACHE)})
        own = stage.moments(activations, sizes.read, teachers_logits)
        moments += [
            (number, items)
            for items in (*(each | others for each in own), *(state | each for each in briefly))
        ]
        resting = max(resting, sum(state.values()))
    number, items = max(moments, key=lambda moment: sum(moment[1].values()))
    return Peak(number, {name: size for name, size in items.items() if size}, resting)


def peak_of(
    model: TrainedModel,
    settings: Settings,
    runtime: Runtime,
    packing: Packing,
    rows: list[Example],
    terms: TokenTerms,
    beside: Beside,
) -> Peak:
    """With these rows as one micro-batch. CP ranks hold as many tokens, but not as many targets."""
    layout, numbers = packing.layout, list(range(len(rows)))
    batches = (build_micro_batch(rows, numbers, packing, rank, terms) for rank in range(layout.cp))
    sizes = {MicroBatchSizes.of(batch, model.head_size is not None) for batch in batches}
    return max(
        (_worst_stage(model, settings, runtime, layout, each, beside) for each in sizes),
        key=lambda peak: peak.total,
    )


class _Stage:
    def __init__(
        self, model: TrainedModel, runtime: Runtime, layout: Layout, stage: int, settings: Settings
    ) -> None:
        quantizes, self._optim = settings.model.quantize, settings.optim
        self._model, self._runtime, self._layout, self._stage = model, runtime, layout, stage
        self._size = runtime.dtype.itemsize
        self._is_first, self._is_last = stage == 0, stage == layout.pp - 1
        # These count the values on a TP rank, as GTP has gathered them.
        self._vocabulary = layout.padded_vocab(model.architecture.vocab_size) // layout.tp
        self._embedding = self._vocabulary * model.architecture.hidden_size
        # The tensors of one parameter are treated alike, so the first stands for them all.
        held = [rows[0] for rows in model.on_stage(layout, stage).values()]
        self._parameters = [(row, self._values(row)) for row in held]
        # A parameter that is frozen in part has a whole gradient, but optimizer state only for the rest.
        self._trained = [
            (row, values, updated / self._whole_size(row))
            for row, values in self._parameters
            if (updated := model.parameter_sizes[row.name].trained)
        ]
        self._linears: Counter[int | None] = Counter()  # The dense linear weights of each layer.
        for row, values in self._parameters:
            self._linears[row.layer] += values * layout.gtp if row.is_dense_linear else 0
        self._quantized = [values for row, values in self._parameters if quantizes and row.is_projection]
        plain = sum(values for _, values in self._parameters) - sum(self._quantized)
        self.weight_bytes = plain * self._size + int(sum(self._quantized) * nf4.VALUE_BYTES)
        self.trained_bytes = sum(values for _, values, _ in self._trained) * self._size
        self._built = {
            "Weights": self.weight_bytes,
            "Gradients, in fp32": self.trained_bytes // self._size * 4,
        }

    @property
    def optimizer_bytes(self) -> int:
        """The ranks that hold the same values share their state."""
        layout, each = self._layout, self._optim.state_bytes(self._size)
        peers = {True: layout.dp * layout.cp, False: layout.stage_size // layout.expert_ranks}
        return sum(
            int(values * share * each) // peers[row.expert is None] for row, values, share in self._trained
        )

    @property
    def state(self) -> Items:
        """What the device holds between two steps."""
        is_offloaded = self._runtime.offloads(self._optim)
        return (
            self._built | {"Optimizer state": 0 if is_offloaded else self.optimizer_bytes} | self._buffers()
        )

    def moments(self, activations: Activations, targets: int, teachers_logits: int) -> list[Items]:
        """What is held at each of the points where the peak can be."""
        model, layout, size, state = self._model, self._layout, self._size, self.state

        def kept(count: int, size: int) -> Items:
            return {f"Activations of {count} micro-batches" if count > 1 else "Activations": size}

        # The run's first trial fills the pipeline with the largest micro-batch. An interleaved one holds some
        # micro-batches only in part.
        one, held = activations.kept(self._stage), activations.in_flight(self._stage)
        in_flight = math.ceil(held / one)
        full = state | kept(in_flight, held)
        is_fused = self._runtime.has_kernels and layout.gtp == 1  # Gradients are added straight into fp32.
        weight_gradients = 0 if model.peft.is_lora else max(self._linears.values()) * size
        dequantized = max(self._quantized, default=0) * size
        moments = [
            self._built | {"Weights, while DDP copies them": self.trained_bytes},
            full | {"One layer's backward pass": activations.in_backward + weight_gradients + dequantized},
        ]
        if self._is_last and model.head_size is None:
            moments.append(full | {"A chunk of logits": self._logits(targets) + teachers_logits})
        if self._is_first and model.has_updates(model.architecture.embedding) and not is_fused:
            others = kept(in_flight - 1, held - one // layout.vpp)
            moments.append(state | others | {"The embedding's gradient": self._embedding * size})
        return moments

    def _whole_size(self, row: TensorRow) -> int:
        """The padding of a vocabulary has optimizer state only if the whole matrix trains."""
        if row.name in self._model.new_rows:
            return self._embedding * self._layout.tp
        return self._model.parameter_sizes[row.name].whole

    def _values(self, row: TensorRow) -> int:
        """How many values this rank holds of the parameter that begins with this tensor."""
        layout, whole = self._layout, self._model.parameter_sizes[row.name].whole
        if row.is_vocabulary:
            return self._embedding // layout.gtp
        if row.expert is not None:
            return whole // layout.ep // (1 if row.split is None else layout.expert_tp)
        return whole // (1 if row.split is None else layout.tp) // (layout.gtp if row.is_dense_linear else 1)

    def _buffers(self) -> Items:
        buffers = {}
        if self._runtime.precision == "fp8":  # Each value takes a byte, and its transpose another.
            buffers["FP8 copies of the weights"] = 2 * self._linears.total()
        if (
            self._layout.gtp > 1
        ):  # Each shape of weight has a gathered copy, and its gradient or a second copy.
            embedding = self._embedding * self._size * self._is_first
            second = self._size if self._model.peft.is_lora else 4
            buffers["GTP's buffers"] = max(self._linears.values()) * (self._size + second) + embedding
        return buffers

    def logit_bytes(self, targets: int) -> int:
        rows = min(chunk_rows(self._runtime.chunk_logits, self._vocabulary), targets)
        return rows * self._vocabulary * self._size

    def _logits(self, targets: int) -> int:
        """See `model/log_probs.py`."""
        runtime, size = self._runtime, self._size
        model = self._model.architecture
        output = model.embedding if model.tied else model.lm_head
        logits = self.logit_bytes(targets) // size
        if runtime.has_kernels:
            scratch = 0  # The kernels work in place.
        elif size == 4:
            scratch = 4 * logits  # logsumexp makes a copy.
        else:  # There is an fp32 copy as well, or later the logits' gradient and the weight's.
            scratch = max(8 * logits, (logits + self._embedding * self._model.has_updates(output)) * size)
        gathered = (
            self._embedding * (size + 4 * self._model.has_updates(output)) if self._layout.gtp > 1 else 0
        )
        hidden_gradient = targets * model.hidden_size * size
        return logits * size + scratch + gathered + hidden_gradient
