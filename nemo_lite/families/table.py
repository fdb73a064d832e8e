"""The table of a model's tensors: what each is called on disk, and which parameter of ours holds it.

Loading, checkpoints, the export, LoRA, `verify`, `plan` and the benchmark all read this one table.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Literal

from nemo_lite.parallel.layout import Layout

SCORE = "score.weight"
OUTPUTS, INPUTS = -2, -1  # These are the two dimensions of a linear layer's weight.
ROUTER = "router"  # LoRA adapts a router only under this name.

Shape = tuple[int, ...]
Shapes = dict[str, Shape]


@dataclass(frozen=True)
class RankPlace:
    """Which share of the split tensors a rank holds."""

    tp: int = 0
    expert_tp: int = 0
    experts: range = range(0)


@dataclass(frozen=True)
class TensorRow:
    name: str
    shape: Shape
    # The path of our parameter, within the layer if there is one. The tensors that share a parameter lie
    # in it one after another, in the table's order.
    parameter: str
    split: int | None = None  # TP splits this dimension. With None, each rank holds the whole tensor.
    start: Literal["normal", "ones", "zeros", "lora_a"] = "normal"  # Its initializer, if no file holds it.
    target: str | None = None  # The name by which `peft.targets` adapts this weight.
    layer: int | None = None
    # The number of the expert that this tensor belongs to, or "all" if its first dimension counts them.
    # `parallel.expert_tp` then takes the place of TP.
    expert: int | Literal["all"] | None = None
    # The relative sizes of the projections that lie along the split dimension. Each is split on its own.
    parts: tuple[int, ...] = (1,)
    is_fixed: bool = False  # transformers keeps it as a buffer, in fp32, and never trains it.
    is_transposed: bool = False  # A linear layer's weight that is stored as [inputs, outputs], as in GPT-2.
    reads_latent: bool = False  # Every TP rank has this weight's input whole, so the layer exchanges nothing.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dimension(self, side: int) -> int:
        """Where a linear weight has its `OUTPUTS` or its `INPUTS`."""
        return OUTPUTS + INPUTS - side if self.is_transposed else side

    @property
    def outputs_and_inputs(self) -> tuple[int, int]:
        """The `out_features` and `in_features` of a linear layer's weight."""
        return self.shape[self.dimension(OUTPUTS)], self.shape[self.dimension(INPUTS)]

    @property
    def is_vocabulary(self) -> bool:
        return self.layer is None and self.split is not None

    @property
    def is_projection(self) -> bool:
        """Whether it is a linear weight of a block, and no router. `model.quantize` applies to these."""
        return self.target not in (None, ROUTER)

    @property
    def is_dense_linear(self) -> bool:
        """Whether one of the back end's linear layers holds it, which GTP shards and FP8 casts."""
        return self.is_projection and self.expert is None

    def boxes(self, layout: Layout, place: RankPlace) -> list[tuple[Shape, Shape]]:
        """The offsets and the sizes of the parts of this tensor that a rank holds, before GTP cuts them."""
        if isinstance(self.expert, int) and self.expert not in place.experts:
            return []
        # For each dimension, these are the starts and the lengths of what is held.
        spans = [[(0, size)] for size in self.shape]
        rank, degree = (place.tp, layout.tp) if self.expert is None else (place.expert_tp, layout.expert_tp)
        if self.split is not None and degree > 1:
            sizes = [self.shape[self.split] * part // sum(self.parts) for part in self.parts]
            spans[self.split] = []
            for stop, whole in zip(accumulate(sizes), sizes, strict=True):
                share = (layout.padded_vocab(whole) if self.is_vocabulary else whole) // degree
                length = min(max(whole - rank * share, 0), share)
                spans[self.split].append((stop - whole + rank * share, length))
        if self.expert == "all":
            is_one_box = all(len(each) == 1 for each in spans)
            spans[0] = (
                [(place.experts.start, len(place.experts))] if is_one_box else [(e, 1) for e in place.experts]
            )
        return [(tuple(at for at, _ in box), tuple(size for _, size in box)) for box in product(*spans)]


Table = dict[str, TensorRow]
