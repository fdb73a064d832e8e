"""The table of a model's tensors: what each is called on disk, and which parameter of ours holds it.

Loading, checkpoints, the export, LoRA, `verify`, `plan` and the benchmark all read this one table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from nemo_lite.families.layers import Attention, Experts, Layer, Mlp
from nemo_lite.parallel.layout import Layout

EMBEDDING, LM_HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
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
    start: Literal["normal", "ones", "zeros", "lora_a"] = "normal"  # For a tensor that no file holds.
    target: str | None = None  # The name by which `peft.targets` adapts this weight.
    layer: int | None = None
    # The number of the expert that this tensor belongs to, or "all" if its first dimension counts them.
    # `parallel.expert_tp` then takes the place of TP.
    expert: int | Literal["all"] | None = None
    parts: int = 1  # The split dimension holds this many projections, and each is split on its own.
    is_fixed: bool = False  # transformers keeps it as a buffer, in fp32, and never trains it.
    is_transposed: bool = False  # A linear layer's weight that is stored as [inputs, outputs], as in GPT-2.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def outputs_and_inputs(self) -> tuple[int, int]:
        """Those of a linear layer's weight."""
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def is_vocabulary(self) -> bool:
        return self.layer is None and self.split is not None

    @property
    def is_projection(self) -> bool:
        """Whether it is a linear weight of a block, and no router. These are what `model.quantize` packs."""
        return self.target not in (None, ROUTER)

    @property
    def is_dense_linear(self) -> bool:
        """Whether one of the back end's linear layers holds it, which GTP shards and FP8 casts."""
        return self.is_projection and self.expert is None

    def boxes(self, layout: Layout, place: RankPlace) -> list[tuple[Shape, Shape]]:
        """The offsets and the sizes of the parts of this tensor that a rank holds, before GTP cuts them."""
        if isinstance(self.expert, int) and self.expert not in place.experts:
            return []
        spans = [
            [(0, size)] for size in self.shape
        ]  # For each dimension, the starts and lengths that are held.
        rank, degree = (place.tp, layout.tp) if self.expert is None else (place.expert_tp, layout.expert_tp)
        if self.split is not None and degree > 1:
            whole = self.shape[self.split] // self.parts
            share = (layout.padded_vocab(whole) if self.is_vocabulary else whole) // degree
            length = min(max(whole - rank * share, 0), share)
            spans[self.split] = [(part * whole + rank * share, length) for part in range(self.parts)]
        if self.expert == "all":
            is_one_box = all(len(each) == 1 for each in spans)
            spans[0] = (
                [(place.experts.start, len(place.experts))] if is_one_box else [(e, 1) for e in place.experts]
            )
        return [(tuple(at for at, _ in box), tuple(size for _, size in box)) for box in product(*spans)]


Table = dict[str, TensorRow]


def projection(name: str, shape: Shape, module: str, split: int) -> TensorRow:
    return TensorRow(f"{name}.weight", shape, f"{module}.weight", split, target=name.rpartition(".")[2])


def norm(name: str, size: int, module: str) -> TensorRow:
    return TensorRow(f"{name}.weight", (size,), f"{module}.weight", start="ones")


def attention_tensors(attention: Attention, hidden: int) -> list[TensorRow]:
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    widths = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    rows = [projection(name, (width, hidden), "attention.qkv", OUTPUTS) for name, width in widths.items()]
    rows.append(projection("self_attn.o_proj", (hidden, queries), "attention.out", INPUTS))
    if attention.qkv_bias:
        rows += [
            TensorRow(f"{name}.bias", (n,), "attention.qkv.bias", 0, "zeros") for name, n in widths.items()
        ]
    if attention.qk_norm:
        rows += [
            TensorRow(
                f"self_attn.{x}_norm.weight", (attention.head_dim,), f"attention.{x}_gain", start="ones"
            )
            for x in "qk"
        ]
    return rows


def mlp_tensors(mlp: Mlp, hidden: int, name: str = "mlp", module: str = "mlp") -> list[TensorRow]:
    return [
        projection(f"{name}.gate_proj", (mlp.width, hidden), f"{module}.gate_up", OUTPUTS),
        projection(f"{name}.up_proj", (mlp.width, hidden), f"{module}.gate_up", OUTPUTS),
        projection(f"{name}.down_proj", (hidden, mlp.width), f"{module}.down", INPUTS),
    ]


def router(name: str, experts: Experts, hidden: int) -> TensorRow:
    return TensorRow(f"{name}.weight", (experts.count, hidden), "mlp.router.weight", target=ROUTER)


def experts_one_by_one(
    name: str, experts: Experts, hidden: int, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> list[TensorRow]:
    """`names` are the family's own for the gate, the up and the down projection."""
    like = mlp_tensors(Mlp(experts.width), hidden, module="mlp.experts")
    return [
        replace(row, name=f"{name}.{expert}.{own}.weight", target=own, expert=expert)
        for expert in range(experts.count)
        for own, row in zip(names, like, strict=True)
    ]


def experts_stacked(gate_up: str, down: str, experts: Experts, hidden: int) -> list[TensorRow]:
    """One tensor holds all gate and up projections, each gate first, and another all down projections."""

    def stack(name: str, shape: Shape, module: str, split: int, parts: int) -> TensorRow:
        target = name.removesuffix(".weight").rpartition(".")[2]
        path = f"mlp.experts.{module}.weight"
        return TensorRow(name, (experts.count, *shape), path, split, target=target, expert="all", parts=parts)

    return [
        stack(gate_up, (2 * experts.width, hidden), "gate_up", OUTPUTS, parts=2),
        stack(down, (hidden, experts.width), "down", INPUTS, parts=1),
    ]


def norms_and_attention(layer: Layer, hidden: int) -> list[TensorRow]:
    return [
        norm("input_layernorm", hidden, "attention_norm"),
        norm("post_attention_layernorm", hidden, "mlp_norm"),
        *attention_tensors(layer.attention, hidden),
    ]


def usual_tensors(
    layer: Layer, hidden: int, stacked: bool = False, shared: str = "mlp.shared_expert"
) -> list[TensorRow]:
    """One layer's tensors, under the names that most families share with Llama and Qwen."""
    rows, mlp = norms_and_attention(layer, hidden), layer.mlp
    if isinstance(mlp, Mlp):
        return rows + mlp_tensors(mlp, hidden)
    rows.append(router("mlp.gate", mlp, hidden))
    if stacked:
        rows += experts_stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", mlp, hidden)
    else:
        rows += experts_one_by_one("mlp.experts", mlp, hidden)
    if mlp.routing.has_selection_bias:
        name = "mlp.gate.e_score_correction_bias"
        rows.append(TensorRow(name, (mlp.count,), "mlp.router.selection_bias", start="zeros", is_fixed=True))
    if mlp.shared is not None:
        rows += mlp_tensors(mlp.shared, hidden, shared, "mlp.shared")
    if mlp.shared_is_gated:
        rows.append(TensorRow(f"{shared}_gate.weight", (1, hidden), "mlp.shared_gate"))
    return rows
