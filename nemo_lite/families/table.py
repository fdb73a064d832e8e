"""The table of a model's tensors: what each is called on disk, and which parameter of ours holds it.

Loading, checkpoints, the export, LoRA, `verify`, `plan` and the benchmark all read this one table.
"""

import math
from dataclasses import dataclass
from typing import Literal

from nemo_lite.families.layers import Attention, Layer, Mlp
from nemo_lite.parallel.layout import Layout

EMBEDDING, LM_HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
OUTPUTS, INPUTS = -2, -1  # These are the two dimensions of a linear layer's weight.

Shape = tuple[int, ...]
Shapes = dict[str, Shape]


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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vocabulary(self) -> bool:
        return self.layer is None and self.split is not None

    def boxes(self, layout: Layout, tp_rank: int) -> list[tuple[Shape, Shape]]:
        """The offsets and the sizes of the parts of this tensor that a rank holds, before GTP cuts them."""
        offsets, sizes = [0] * len(self.shape), list(self.shape)
        if self.split is not None:
            whole = self.shape[self.split]
            share = (layout.padded_vocab(whole) if self.is_vocabulary else whole) // layout.tp
            offsets[self.split] = tp_rank * share
            sizes[self.split] = min(max(whole - tp_rank * share, 0), share)
        return [(tuple(offsets), tuple(sizes))]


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
        rows += [norm(f"self_attn.{x}_norm", attention.head_dim, f"attention.{x}_norm") for x in "qk"]
    return rows


def mlp_tensors(mlp: Mlp, hidden: int, name: str = "mlp", module: str = "mlp") -> list[TensorRow]:
    return [
        projection(f"{name}.gate_proj", (mlp.width, hidden), f"{module}.gate_up", OUTPUTS),
        projection(f"{name}.up_proj", (mlp.width, hidden), f"{module}.gate_up", OUTPUTS),
        projection(f"{name}.down_proj", (hidden, mlp.width), f"{module}.down", INPUTS),
    ]


def llama_tensors(layer: Layer, hidden: int) -> list[TensorRow]:
    """One layer's tensors, under the names that most families share with Llama."""
    return [
        norm("input_layernorm", hidden, "attention_norm"),
        norm("post_attention_layernorm", hidden, "mlp_norm"),
        *attention_tensors(layer.attention, hidden),
        *mlp_tensors(layer.mlp, hidden),
    ]
