"""transformers' own module, with our loading, our output layer and, where it can, our attention."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_lite.backends.torch_layers import torch_backend
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.packing import Packing
from nemo_lite.families.table import SCORE
from nemo_lite.hf.any_model.skeleton import blocks, build_skeleton, language_head, read_config, text_model
from nemo_lite.hf.any_model.stored_names import place
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.any_model import probe
from nemo_lite.model.any_model.attention import CannotPack, PackedAttention
from nemo_lite.model.any_model.balance import RouterLogits
from nemo_lite.model.any_model.body import Body, fixed_rope_length
from nemo_lite.model.any_model.logits import AnyOutputLayer, LogitRule
from nemo_lite.model.any_model.lora import Adapter, add_adapter, watch_linears
from nemo_lite.model.any_model.norms import fuse_norms
from nemo_lite.model.log_probs import OutputLayer
from nemo_lite.model.network import Network, Pass
from nemo_lite.model.pieces import Piece
from nemo_lite.model.readout import Readout, ScoreHead
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_CHUNK_LOGITS_IN_PLACE = 2**29  # Our kernels make no copy of the logits, so a chunk can be larger.


class _Stage(MegatronModule):
    """What Megatron's DDP and schedule expect of a model: here, the one and only pipeline stage."""

    model_type, pre_process, post_process = ModelType.encoder_or_decoder, True, True
    share_embeddings_and_output_weights = False  # There is no second stage to share them with.

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        # Megatron checks the sizes, but only its own layers would read them.
        sizes = {"num_layers": 1, "hidden_size": 1, "num_attention_heads": 1}
        precision = {"bf16": dtype == torch.bfloat16, "params_dtype": dtype, "pipeline_dtype": dtype}
        super().__init__(TransformerConfig(**sizes, **precision, calculate_per_token_loss=True))
        self.model = model

    def set_input_tensor(self, _: Any) -> None:
        pass

    def train(self, mode: bool = True) -> "_Stage":
        """The model stays in evaluation mode, which turns off dropout and the routers' noise."""
        self.training = mode
        return self

    def forward(self, run: Any) -> Tensor:
        return run()


class TransformersNetwork(Network):
    def __init__(self, source: ModelSource, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source, self._has_head = source, self.model.head_size is not None
        self._has_kernels = self.device.type == "cuda" and self.runtime.dtype == torch.bfloat16

    def build(self, weights: InitialWeights) -> None:
        self.backend = torch_backend(self.device, self.runtime.dtype)
        if self._has_kernels:
            from nemo_lite.backends.kernels import with_kernels

            self.backend = with_kernels(self.backend)
        model = build_skeleton(self._source, self.runtime.dtype, **self._implementations())
        self.module, self.pieces, self.copies = _Stage(model, self.runtime.dtype), {}, set()
        self._allocate(model)
        self.load(weights)
        self._body = Body(model, self._has_head)
        fuse_norms(text_model(model))
        with watch_linears(model) as called:
            self._probe(model)
        if self._has_head:
            self.module.score = self._head = ScoreHead(*self.model.base[SCORE].shape[::-1], self.runtime.dtype)
            self.pieces[self._head.weight] = [Piece(SCORE, (0, 0), tuple(self._head.weight.shape))]
        base, self.pieces = self.pieces, self._add_adapters(model, called)
        self.pieces |= {each: base[each] for each in base if base[each][0].name == SCORE}
        self.load(weights)
        self.pieces = base | self.pieces
        for tensor, pieces in self.pieces.items():
            tensor.requires_grad_(pieces[0].name in self.model.trained)
        if self.settings.model.recompute == "full":
            for _, block in blocks(model):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def _implementations(self) -> dict[str, str]:
        config, options = read_config(self._source).get_text_config(decoder=True), {}
        if getattr(config, "attn_logit_softcapping", None):  # transformers' default kernel drops the cap.
            options["attn_implementation"] = "eager"
        if not self._has_kernels:  # The grouped product is made for bf16 on a GPU.
            options["experts_implementation"] = "eager"
        return options

    def _allocate(self, model: Any) -> None:
        """Give the table's tensors their memory. A tower's weights become zeros that take none."""
        table = {name: row for name, row in self.model.base.items() if name != SCORE}
        placed = place(model, {name: row.shape for name, row in table.items()})
        if lost := table.keys() - {part.name for parts in placed.values() for part in parts}:
            raise NemoLiteError(f"model.backend=transformers has no place for {min(lost)}.")
        in_fp32 = model._keep_in_fp32_modules_strict or ()
        made: dict[Tensor, Tensor] = {}
        for path, module in model.named_modules():
            for name, old in [*module._parameters.items(), *module._buffers.items()]:
                if old is None:
                    continue
                if old not in placed:
                    zeros = torch.zeros((), dtype=old.dtype, device=self.device).expand(old.shape)
                    is_unused = module._parameters.pop(name, None) is not None
                    module._buffers[name] = zeros if is_unused else old.to(self.device)
                    continue
                if old not in made:
                    is_exact = table[placed[old][0].name].is_fixed
                    is_exact |= any(re.search(pattern, f"{path}.{name}") for pattern in in_fp32)
                    dtype = torch.float32 if is_exact else self.runtime.dtype
                    dtype = dtype if old.is_floating_point() else old.dtype
                    made[old] = nn.Parameter(torch.empty_like(old, dtype=dtype, device=self.device), False)
                    self.pieces[made[old]] = _pieces(placed[old])
                module._buffers.pop(name, None)
                module._parameters[name] = made[old]

    def _probe(self, model: Any) -> None:
        """Decide how rows are laid out, and how the logits are made."""
        self._alone_above = fixed_rope_length(model.config.get_text_config(decoder=True))
        try:
            rows_stay_apart = probe.check_causal(self._body, self.device)
            if not self._has_head:
                self._choose_output_layer(model)
        except (NemoLiteError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The model's own code may raise anything.
            raise NemoLiteError(
                f"model.path: transformers cannot run {self._source.name} on text alone: "
                f"{type(error).__name__}: {error}"
            ) from error
        if not rows_stay_apart:
            self._alone_above = 0
        self._attention, self._why_padded = PackedAttention(model, self.backend, self.groups.collection.cp), ""
        longest = getattr(self.model.architecture, "longest_row", None) or 0
        if not self.settings.data.padding_free:
            self._why_padded = "data.padding_free is false"
        elif longest > self._alone_above > 0:
            self._why_padded = "its RoPE changes with the longest row"
        else:
            try:
                probe.switch_to_packing(self._body, self._attention, self.device)
            except CannotPack as reason:
                self._why_padded = str(reason)
        ranks_that_pad = torch.tensor([int(bool(self._why_padded))])
        dist.all_reduce(ranks_that_pad, group=self.groups.control)
        if ranks_that_pad.item() not in (0, self.groups.control.size()):
            raise NemoLiteError(
                "The ranks disagree on whether this model's rows can be packed. Set data.padding_free=false."
            )

    def _choose_output_layer(self, model: Any) -> None:
        self._head, rule = language_head(model), LogitRule.measure(model, self.device)
        self._output_layer: Any = AnyOutputLayer(self._head.bias, rule, self.runtime.chunk_logits)
        self._logit_scale = 1.0
        if self._head.bias is None and rule.cap is None:
            chunk = _CHUNK_LOGITS_IN_PLACE if self._has_kernels else self.runtime.chunk_logits
            tp = self.groups.collection.tp
            self._output_layer = OutputLayer(self.backend, self._head.out_features, tp, chunk)
            self._logit_scale = rule.scale
            # The output layer adds to the gradient buffer itself. With this mark DDP adds the embedding's too.
            self._head.weight.zero_out_wgrad = self.model.architecture.tied

    def _add_adapters(self, model: Any, called: set[nn.Module]) -> dict[Any, list[Piece]]:
        adapted, pieces = {row.name for row in self.model.adapted}, {}
        like = torch.empty(0, dtype=self.runtime.dtype, device=self.device)
        for path, weight in list(model.named_parameters()):
            parts = [self.model.base[piece.name] for piece in self.pieces[weight]]
            if any(row.name in adapted for row in parts):
                owner_path, _, attribute = path.rpartition(".")
                owner, adapter = model.get_submodule(owner_path), Adapter(parts, adapted, self.model, like)
                add_adapter(owner, attribute, adapter, is_plain_linear=owner in called and len(parts) == 1)
                pieces |= adapter.pieces
        return pieces

    def fitted(self, packing: Packing) -> Packing:
        return replace(packing, packed=False, share_prompt=False) if self._why_padded else packing

    def forward(self, wrapped: Any, batch: MicroBatch, this_pass: Pass) -> Tensor:
        return wrapped(partial(self._run, batch, this_pass))

    def _run(self, batch: MicroBatch, this_pass: Pass) -> Tensor:
        if self.settings.parallel.overlap_param_gather:  # A model may read a weight without calling its module.
            ensure_params_ready(self.pieces)
        routers = RouterLogits(self._body.model, self.model.architecture.experts)
        with routers.collected(this_pass.routed is not None and bool(self.settings.model.router_aux_loss_coef)):
            hidden = self._hidden(batch, routers)
        output_layer, scale = (None, 1.0) if self._has_head else (self._output_layer, self._logit_scale)
        readout = Readout(
            batch, self.groups, output_layer, this_pass.token_gradient, self._has_head, False, scale
        )
        numbers = readout(hidden.index_select(0, readout.kept)[:, None], self._head, None)
        return routers.tally(numbers, this_pass)

    def _hidden(self, batch: MicroBatch, routers: RouterLogits) -> Tensor:
        if not self._why_padded:
            self._attention.spans = batch.spans
            positions = batch.positions * (batch.uses > 0)  # Padding may lie past the last learned position.
            routers.uses.append(batch.uses)
            return self._body(batch.tokens[None], position_ids=positions[None], **routers.inputs)[0]
        tokens, uses = (each.view(batch.spans.padded_rows or 1, -1) for each in (batch.tokens, batch.uses))
        lengths = uses.count_nonzero(1).clamp(min=2).tolist()  # A filler has no token, and must still run.
        hidden = {}
        for group in _groups(lengths, self._alone_above):
            longest = max(lengths[row] for row in group)
            routers.uses.append(uses[group, :longest].flatten())
            found = self._body(tokens[group, :longest], **routers.inputs)
            hidden |= dict(zip(group, nn.functional.pad(found, (0, 0, 0, tokens.shape[1] - longest)), strict=True))
        return torch.cat([hidden[row] for row in range(len(lengths))])

    def warm_up(self, batches: Iterable[MicroBatch]) -> None:
        """None of the kernels that run here is tuned for a size."""

    def report(self) -> None:
        model = self._body.model
        native = f"transformers' {text_model(model).config._attn_implementation}"
        console.info(
            f"Running on {self.runtime.device_type} ({self.groups.layout}) in {self.runtime.precision}. "
            f"Back end: transformers ({type(model).__name__}). "
            f"Attention: {native if self._why_padded else ', else '.join(self._attention.labels)}."
        )
        if self._why_padded:
            console.info(f"Rows are padded, not packed, because {self._why_padded}.")
            if self._alone_above == 0:
                console.info("Each row runs alone, because its result would depend on the rest of its batch.")
            elif math.isfinite(self._alone_above):
                console.info(f"A row of more than {self._alone_above:,} tokens runs alone.")


def _pieces(parts: list[Any]) -> list[Piece]:
    pieces, start = [], 0
    for part in parts:
        offsets = tuple((part.first_row or 0) if dim == 0 else 0 for dim in range(len(part.shape)))
        pieces.append(Piece(part.name, offsets, part.shape, start))
        start += math.prod(part.shape)
    return pieces


def _groups(lengths: list[int], alone_above: float) -> list[list[int]]:
    """The rows that run together."""
    short = [row for row, length in enumerate(lengths) if length <= alone_above]
    long = [[row] for row, length in enumerate(lengths) if length > alone_above]
    return [short, *long] if short else long
