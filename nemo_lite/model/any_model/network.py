"""transformers' own module, with our loading, our output layer and, where it can, our attention."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig

from nemo_lite.backends.choose import choose_backend
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.packing import Packing
from nemo_lite.families.table import SCORE
from nemo_lite.hf.any_model.ropes import DynamicRopes
from nemo_lite.hf.any_model.skeleton import blocks, build_skeleton, exact_kernels, language_head, text_model
from nemo_lite.hf.plain_torch import has_delta_rules, plain_delta_rules
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.any_model import balance
from nemo_lite.model.any_model.body import Body
from nemo_lite.model.any_model.functions import with_our_functions
from nemo_lite.model.any_model.logits import LogitRule
from nemo_lite.model.any_model.lora import Adapter, add_adapter, convert_when_used, watch_linears
from nemo_lite.model.any_model.mlps import fuse_mlps
from nemo_lite.model.any_model.norms import fuse_norms
from nemo_lite.model.any_model.parameters import allocate
from nemo_lite.model.any_model.routers import Routers
from nemo_lite.model.any_model.rows import Rows
from nemo_lite.model.log_probs import OutputLayer
from nemo_lite.model.network import Network
from nemo_lite.model.passes import Pass
from nemo_lite.model.pieces import Piece, checksums, load_weights
from nemo_lite.model.readout import Readout, ScoreHead
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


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
    rows: Rows
    running: tuple[MicroBatch, Pass]  # `verify` reads which tokens the routers are choosing for.
    output_layer: Any = None  # A model with a score head has none.
    _logit_scale = 1.0

    def __init__(self, source: ModelSource, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source, self._has_head = source, self.model.head_size is not None

    def build(self, weights: InitialWeights) -> None:
        settings, runtime = self.settings, self.runtime
        packing = Packing.resolve(settings, self.groups.layout, self.device.type)
        self.backend = choose_backend(runtime, packing, self.device, settings.peft.is_lora)
        model = build_skeleton(
            self._source, runtime.dtype, **exact_kernels(self._source, runtime.has_kernels)
        )
        self.module, self.copies = _Stage(model, runtime.dtype), set()
        table = {name: row for name, row in self.model.base.items() if name != SCORE}
        self.pieces = allocate(model, table, self.device, settings.model.quantize is not None)
        self.load(weights)
        owners = {weight: _owner(model, path) for path, weight in model.named_parameters()}
        self._with_our_functions = with_our_functions(text_model(model), self.backend, self.device)
        for owner, attribute in owners.values():
            convert_when_used(owner, attribute, runtime.dtype, self._with_our_functions)
        fuse_norms(text_model(model))
        fuse_mlps(text_model(model), self.backend)
        self._choose_delta_rule(model)
        for _, block in blocks(model):
            block.forward = self._with_our_functions(block.forward)
        with watch_linears(model) as called:
            self._probe(model)
        self.routers = Routers(model)

        added = self._add_adapters(owners, called) | self._add_score_head()
        load_weights(added, weights)
        self.pieces |= added
        for parameter, pieces in self.pieces.items():
            parameter.requires_grad_(any(self.model.has_updates(piece.name) for piece in pieces))
        inside = {parameter for _, block in blocks(model) for parameter in block.parameters()}
        # In a list, since all ranks must gather them in the same order.
        self._outside_blocks = [parameter for parameter in self.pieces if parameter not in inside]
        recomputed = settings.model.recomputed_layers(len(list(blocks(model))))
        for number, (_, block) in enumerate(blocks(model)):
            if settings.parallel.overlaps_gather and self.groups.layout.dp > 1:
                # A block may read a weight without calling its module, and so miss Megatron's own wait.
                block.register_forward_pre_hook(lambda block, _: ensure_params_ready(block.parameters()))
            if number < recomputed:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def _choose_delta_rule(self, model: Any) -> None:
        if not has_delta_rules(model):
            return
        if self.runtime.has_kernels:
            from nemo_lite.backends.kernels.delta_rule import library_refuses

            if not library_refuses():
                return
            console.warn(
                "flash-linear-attention refuses this Triton, so Gated DeltaNet runs in plain torch, which is "
                "several times slower. Triton 3.7.1 mends it."
            )
        for _, block in blocks(model):
            block.forward = plain_delta_rules(model)(block.forward)

    def _probe(self, model: Any) -> None:
        """Decide how rows are laid out, and how the logits are made."""
        body, may_pack = Body(model, self._has_head), self.settings.data.padding_free
        self._ropes, before = body.ropes, checksums(self.pieces)
        try:
            if not self._has_head:
                self._choose_output_layer(model)
            self.rows = Rows(body, self.backend, self.groups, self.device, may_pack)
        except (NemoLiteError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The model's own code may raise anything.
            raise NemoLiteError(
                f"model.path: transformers cannot run {self._source.name} on text alone: "
                f"{type(error).__name__}: {error}"
            ) from error
        if checksums(self.pieces) != before:
            raise NemoLiteError(
                f"model.path: {type(model).__name__} rewrites its weights as it runs, which is refused."
            )

    def _choose_output_layer(self, model: Any) -> None:
        head, rule = language_head(model), LogitRule.measure(model, self.device)
        self._head, self._logit_scale = head, rule.scale
        self.output_layer = OutputLayer(
            self.backend,
            len(head.weight),
            self.groups.collection.tp,
            self.runtime.chunk_logits,
            rule.cap,
            head.bias,
        )
        # The output layer adds to the gradient buffer itself. With this mark DDP adds the embedding's too.
        head.weight.zero_out_wgrad = self.model.architecture.tied

    def _add_adapters(
        self, owners: dict[Any, tuple[Any, str]], called: set[nn.Module]
    ) -> dict[Any, list[Piece]]:
        adapted = {row.name for row in self.model.adapted}
        pieces: dict[Any, list[Piece]] = {}
        like = torch.empty(0, dtype=self.runtime.dtype, device=self.device)
        for weight, (owner, attribute) in owners.items():
            parts = [self.model.base[piece.name] for piece in self.pieces[weight]]
            if any(row.name in adapted for row in parts):
                adapter = Adapter(parts, adapted, self.model, like, weight.is_swapped)
                add_adapter(owner, attribute, adapter, called, self._with_our_functions)
                pieces |= adapter.pieces
        return pieces

    def _add_score_head(self) -> dict[Any, list[Piece]]:
        if not self._has_head:
            return {}
        outputs, inputs = self.model.base[SCORE].shape
        self.module.score = self._head = ScoreHead(inputs, outputs, self.runtime.dtype)
        return {self._head.weight: [Piece(SCORE, (0, 0), (outputs, inputs))]}

    @property
    def output_weight(self) -> Any:
        return self._head.weight

    def fitted(self, packing: Packing) -> Packing:
        return self.rows.fitted(packing)

    def forward(self, wrapped: Any, batch: MicroBatch, this_pass: Pass) -> Tensor:
        self.running = batch, this_pass
        self.routers.steering.pop("routes", None)
        if batch.routes is not None:
            self.routers.steering["routes"] = partial(self._replay, batch.routes)
        return wrapped(partial(self._run, batch, this_pass))

    def _replay(self, routes: Tensor, router: int, _scores: Tensor, own: Tensor) -> Tensor:
        given = routes[self.rows.places, router]
        return own.where(given < 0, given)

    def _run(self, batch: MicroBatch, this_pass: Pass) -> Tensor:
        ensure_params_ready(self._outside_blocks)
        architecture = self.model.architecture
        counts_routing = this_pass.routed is not None and architecture.has_balance_loss
        with balance.router_logits(self.module.model) as logits:
            hidden, uses = self.rows.hidden(batch, **(balance.ASKING if counts_routing else {}))
        readout = Readout(
            batch,
            self.groups,
            self.output_layer,
            this_pass,
            self._has_head,
            False,
            self._logit_scale,
        )
        assert readout.kept is not None
        read = hidden.index_select(0, readout.kept).to(self._head.weight.dtype)
        numbers = readout(read[:, None], self._head, None)
        if counts_routing and logits and architecture.experts:
            return balance.tally(numbers, torch.cat(logits, 1), uses, architecture.experts, this_pass)
        if counts_routing and self.settings.model.router_aux_loss_coef:
            raise NemoLiteError(
                f"model.router_aux_loss_coef has no effect: {self._source.name} gives out no routers' logits."
            )
        return numbers

    def for_generation(self) -> tuple[Any, DynamicRopes, Routers | None]:
        """The model with transformers' own attention, and without the defaults of its generation config.

        Rows that run alone cannot replay their routes, as a recomputed layer does not know which row it has.
        """
        ensure_params_ready(self.pieces)
        self.rows.choose_attention(is_packed=False)
        self.routers.steering.pop("routes", None)
        self.module.model.generation_config = GenerationConfig()
        return self.module.model, self._ropes, None if self.rows.runs_some_alone else self.routers

    def warm_up(self, batches: Iterable[MicroBatch]) -> None:
        """The largest micro-batch, which every run tries first, compiles all that runs here."""

    def report(self) -> None:
        console.info(
            f"Running on {self.runtime.device_type} ({self.groups.layout}) in {self.runtime.precision}. "
            f"Back end: transformers ({type(self.module.model).__name__}). "
            f"Attention: {self.rows.attention_label}."
        )
        for note in self.rows.notes:
            console.info(note)
        if self.rows.keeps_all_scores:
            console.warn(
                "transformers' eager attention needs memory for a row's length squared. If long rows do not "
                "fit, set model.recompute=full or lower data.max_length."
            )


def _owner(model: Any, path: str) -> tuple[Any, str]:
    module, _, attribute = path.rpartition(".")
    return model.get_submodule(module), attribute
