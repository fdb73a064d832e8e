"""Where each value of this rank's parameters lies in transformers' tensors.

Loading, checkpoints, export and `verify` all read this one map, so none of them knows a layout.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nemo_lite.families.architecture import EMBEDDING, LM_HEAD, SCORE, Architecture
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.fusion import FusedLinear, fused_linears
from nemo_lite.model.readout import ScoreHead


@dataclass(frozen=True)
class Piece:
    """A box of the tensor `name`, held as consecutive values of a local one."""

    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int = 0  # in the flattened local tensor

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(
            slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True)
        )

    def view(self, local: Tensor) -> Tensor:
        return local.detach().view(-1)[self.start : self.start + math.prod(self.sizes)].view(self.sizes)


def cut(pieces: list[Piece], start: int, stop: int) -> list[Piece]:
    """The pieces of the local values from `start` to `stop`, which may begin and end inside a row."""
    result = []
    for piece in pieces:
        width = math.prod(piece.sizes[1:])
        at, end = max(start - piece.start, 0), min(stop - piece.start, piece.sizes[0] * width)
        while at < end:
            row, column = divmod(at, width)
            whole_rows = 0 if column else (end - at) // width
            sizes = (whole_rows, width) if whole_rows else (1, min(width - column, end - at))
            offsets = tuple(map(sum, zip(piece.offsets, (row, column), strict=False)))
            result.append(Piece(piece.name, offsets, sizes[: len(offsets)], piece.start + at - start))
            at += math.prod(sizes)
    return result


def parameter_pieces(gpt: Any, model: Architecture) -> dict[Any, list[Piece]]:
    """Padding rows, of the vocabulary or of GTP, belong to no piece."""
    pieces = {}
    for parameter, whole in _before_gtp(gpt, model):
        shard = parameter.group.rank() if getattr(parameter, "is_gtp_weight_remat", False) else 0
        pieces[parameter] = cut(whole, shard * parameter.numel(), (shard + 1) * parameter.numel())
    unmapped = [name for name, p in gpt.named_parameters() if p not in pieces and p.numel()]
    assert not unmapped, unmapped
    return pieces


def load_weights(pieces: dict[Any, list[Piece]], weights: InitialWeights) -> None:
    def load(parameter: Tensor) -> None:
        parameter.data.zero_()  # padding rows stay so
        for name in {piece.name for piece in pieces[parameter]}:
            with weights.open(name) as stored:
                for piece in pieces[parameter]:
                    if piece.name == name:
                        piece.view(parameter.data).copy_(stored[piece.box])

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as readers:
        list(readers.map(load, pieces))


def checksums(parameters: Iterable[Tensor]) -> list[int]:
    """Sums of the bits, which wrap around: a wider type would need a copy of each tensor."""
    sums = [parameter.data.view(-1).view(torch.int16).sum(dtype=torch.int16) for parameter in parameters]
    return torch.stack(sums).tolist()


def _before_gtp(gpt: Any, model: Architecture) -> Iterator[tuple[Any, list[Piece]]]:
    tp = gpt.pg_collection.tp
    rows = gpt.vocab_size // tp.size()
    real_rows = min(max(model.vocab_size - tp.rank() * rows, 0), rows)
    vocabulary = Piece(EMBEDDING, (tp.rank() * rows, 0), (real_rows, model.hidden_size))
    if gpt.pre_process:
        yield gpt.embedding.word_embeddings.weight, [vocabulary]
    for layer in gpt.decoder.layers:
        yield from _layer(layer, model, tp)
    if gpt.post_process:
        yield _whole(gpt.decoder.final_layernorm.weight, "model.norm.weight")
        if isinstance(gpt.output_layer, ScoreHead):
            yield _whole(gpt.output_layer.weight, SCORE)
        elif gpt.output_layer.weight is not None:
            yield gpt.output_layer.weight, [replace(vocabulary, name=EMBEDDING if model.tied else LM_HEAD)]


def _layer(layer: Any, model: Architecture, tp: Any) -> Iterator[tuple[Any, list[Piece]]]:
    prefix = f"model.layers.{layer.layer_number - 1}."
    parameters = dict(layer.named_parameters())
    for path, name in _NORMS.items():
        if path in parameters:
            yield _whole(parameters[path], f"{prefix}{name}.weight")
    for path, fused in fused_linears(model, tp.size()).items():
        linear = layer.get_submodule(path)
        yield linear.weight, _linear(fused, model, tp, prefix, "weight")
        if model.family.qkv_bias and path.endswith("qkv"):
            yield linear.bias, _linear(fused, model, tp, prefix, "bias")
        if adapter := getattr(linear, "adapter", None):
            for projection, a, b in zip(
                adapter.adapted, adapter.factors("a"), adapter.factors("b"), strict=True
            ):
                a_column, b_row = (0, len(b)) if fused.splits_rows else (a.shape[1], 0)
                yield (
                    a,
                    [Piece(f"{prefix}{projection}.lora_A.weight", (0, tp.rank() * a_column), tuple(a.shape))],
                )
                yield (
                    b,
                    [Piece(f"{prefix}{projection}.lora_B.weight", (tp.rank() * b_row, 0), tuple(b.shape))],
                )


_NORMS = {
    "input_layernorm.weight": "input_layernorm",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm",
    "pre_mlp_layernorm.weight": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm",
    "self_attention.q_layernorm.weight": "self_attn.q_norm",
    "self_attention.k_layernorm.weight": "self_attn.k_norm",
}


def _linear(fused: FusedLinear, model: Architecture, tp: Any, prefix: str, kind: str) -> list[Piece]:
    pieces, start, dims = [], 0, 2 if kind == "weight" else 1
    for band in fused.bands:
        outputs, inputs = model.projections()[band.projection]
        if fused.splits_rows:
            offsets, sizes = (tp.rank() * outputs // tp.size() + band.first_row, 0), (band.rows, inputs)
        else:
            offsets, sizes = (0, tp.rank() * inputs // tp.size()), (band.rows, inputs // tp.size())
        pieces.append(Piece(f"{prefix}{band.projection}.{kind}", offsets[:dims], sizes[:dims], start))
        start += math.prod(sizes[:dims])
    return pieces


def _whole(parameter: Tensor, name: str) -> tuple[Any, list[Piece]]:
    return parameter, [Piece(name, (0,) * parameter.dim(), tuple(parameter.shape))]
