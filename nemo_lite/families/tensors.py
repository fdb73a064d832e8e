"""The rows of the table for each part of a layer, under the names that most families give them."""

from collections.abc import Sequence
from dataclasses import replace

from nemo_lite.families.layers import Attention, DeltaNet, Experts, LatentAttention, Layer, Mlp
from nemo_lite.families.table import INPUTS, OUTPUTS, ROUTER, Shape, TensorRow


def projection(name: str, shape: Shape, module: str, split: int) -> TensorRow:
    return TensorRow(f"{name}.weight", shape, f"{module}.weight", split, target=name.rpartition(".")[2])


def norm(name: str, size: int, parameter: str, layer: Layer) -> TensorRow:
    return TensorRow(
        f"{name}.weight", (size,), parameter, start="zeros" if layer.has_centred_norms else "ones"
    )


def attention_tensors(attention: Attention, layer: Layer, hidden: int) -> list[TensorRow]:
    widths = {f"self_attn.{letter}_proj": width for letter, width in attention.projections.items()}
    rows = [projection(name, (width, hidden), "attention.qkv", OUTPUTS) for name, width in widths.items()]
    shape = hidden, attention.heads * attention.head_dim
    rows.append(projection("self_attn.o_proj", shape, "attention.out", INPUTS))
    if attention.qkv_bias:
        rows += [
            TensorRow(f"{name}.bias", (n,), "attention.qkv.bias", 0, "zeros") for name, n in widths.items()
        ]
    if attention.out_bias:
        rows.append(TensorRow("self_attn.o_proj.bias", (hidden,), "attention.out.bias", start="zeros"))
    if attention.qk_norm:
        rows += [norm(f"self_attn.{x}_norm", attention.head_dim, f"attention.{x}_gain", layer) for x in "qk"]
    if attention.scores.has_sinks:
        rows.append(TensorRow("self_attn.sinks", (attention.heads,), "attention.sinks", 0))
    return rows


def latent_attention_tensors(attention: LatentAttention, layer: Layer, hidden: int) -> list[TensorRow]:
    def expansion(letters: str, outputs: int, inputs: int) -> list[TensorRow]:
        row = projection(f"self_attn.{letters}_b_proj", (outputs, inputs), f"attention.{letters}_up", OUTPUTS)
        gain = norm(f"self_attn.{letters}_a_layernorm", inputs, f"attention.{letters}_gain", layer)
        return [gain, replace(row, reads_latent=True)]

    heads, rank, widths = attention.heads, attention.query_rank, attention.projections
    return [
        projection(
            f"self_attn.{'q_a' if rank else 'q'}_proj", (widths["q"], hidden), "attention.qkv", OUTPUTS
        ),
        projection("self_attn.kv_a_proj_with_mqa", (widths["kv"], hidden), "attention.qkv", OUTPUTS),
        *(expansion("q", heads * attention.head_dim, rank) if rank else ()),
        *expansion("kv", attention.expanded_width, attention.latent_dim),
        projection("self_attn.o_proj", (hidden, heads * attention.value_dim), "attention.out", INPUTS),
    ]


def delta_net_tensors(net: DeltaNet, hidden: int) -> list[TensorRow]:
    qkv, *gates = (
        projection(f"linear_attn.in_proj_{name}", (width, hidden), "attention.qkv", OUTPUTS)
        for name, width in net.projections.items()
    )
    widths, heads = net.qkv_widths, (net.value_heads,)
    filters = sum(widths), 1, net.conv_width
    return [
        replace(qkv, parts=widths),
        *gates,
        projection("linear_attn.out_proj", (hidden, widths[2]), "attention.out", INPUTS),
        TensorRow("linear_attn.conv1d.weight", filters, "attention.filters", 0, parts=widths),
        TensorRow("linear_attn.A_log", heads, "attention.log_rates", 0, "zeros"),
        TensorRow("linear_attn.dt_bias", heads, "attention.step_offsets", 0, "zeros"),
        TensorRow("linear_attn.norm.weight", (net.value_dim,), "attention.gain", start="ones"),
    ]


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
    """One tensor holds all gate and up projections, and another all down projections."""

    def stack(name: str, shape: Shape, module: str, split: int, parts: tuple[int, ...]) -> TensorRow:
        row = TensorRow(
            name,
            (experts.count, *(reversed(shape) if experts.is_transposed else shape)),
            f"mlp.experts.{module}.weight",
            target=name.removesuffix(".weight").rpartition(".")[2],
            expert="all",
            parts=parts,
            is_transposed=experts.is_transposed,
        )
        return replace(row, split=row.dimension(split))

    halves = (1,) if experts.activation.is_interleaved else (1, 1)
    return [
        stack(gate_up, (2 * experts.width, hidden), "gate_up", OUTPUTS, halves),
        stack(down, (hidden, experts.width), "down", INPUTS, (1,)),
    ]


def norms_and_attention(layer: Layer, hidden: int) -> list[TensorRow]:
    norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    if layer.has_closing_norms:
        has_own_norms = isinstance(layer.mlp, Experts) and layer.mlp.has_own_norms
        norms |= {
            "post_attention_layernorm": "attention_closing_norm",
            "pre_feedforward_layernorm": "mlp.before_shared" if has_own_norms else "mlp_norm",
            "post_feedforward_layernorm": "mlp_closing_norm",
        }
    rows = [norm(name, hidden, f"{module}.weight", layer) for name, module in norms.items()]
    if isinstance(layer.attention, DeltaNet):
        return rows + delta_net_tensors(layer.attention, hidden)
    if isinstance(layer.attention, LatentAttention):
        return rows + latent_attention_tensors(layer.attention, layer, hidden)
    return rows + attention_tensors(layer.attention, layer, hidden)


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
