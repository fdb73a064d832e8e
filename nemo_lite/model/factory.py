"""What every part of a layer is built from, and what it is handed with each micro-batch."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from megatron.core.activation_policy.recompute.checkpointing import precision_aware_checkpoint
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from nemo_lite.backends.base import Backend
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.families.layers import Rope
from nemo_lite.model.cache import CachedPass
from nemo_lite.model.linear import WholeLinear
from nemo_lite.model.quantized import QuantizedLinear
from nemo_lite.parallel.groups import ProcessGroups


@dataclass
class BatchContext(PackedSeqParams):
    """This travels with the call, not on a module, as a pipeline has several micro-batches in flight."""

    batch: MicroBatch = None  # type: ignore[assignment]
    # Each token's cosines and sines.
    rotations: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)
    sequences: WholeSequences = None  # type: ignore[assignment]  # Only a model with Gated DeltaNet has them.
    read: Tensor | None = None  # The tokens whose final hidden state is needed. None keeps them all.
    # If this is set, each router notes here, under its layer's index, its choices and, for a balance loss,
    # the sum of each expert's probabilities.
    routed: dict[int, tuple[Tensor, Any]] | None = None
    has_balance_loss: bool = False
    balance_gradient: Tensor | None = None  # d loss / d (a token's probability of each expert)
    routes: Tensor | None = None  # [tokens, layers, K]: the experts to take. -1 leaves it to the router.
    most_tokens: int | None = None  # Of any rank that shares the experts. The first mixture finds it out.
    latest_peers: Any = None  # Those of the last mixture so far that will have a backward pass.
    cache: CachedPass | None = None  # In generation this takes the place of `batch`.


@dataclass(frozen=True)
class LayerFactory:
    """Builds a back end's linear layers and norms for this rank."""

    backend: Backend
    config: Any  # Megatron's TransformerConfig.
    ranks: ProcessGroups
    fuses_norms: bool  # Whether a branch's first linear layer holds the norm before it.
    is_selective: bool  # Whether the insides of attention and the MLP are recomputed.
    quantizes: bool
    whole_linear: type[WholeLinear] | None  # It takes the place of the back end's linear layers.

    @property
    def groups(self) -> Any:
        return self.ranks.collection

    def parameter(self, *shape: int, dtype: torch.dtype | None = None, **marks: bool) -> Any:
        """`marks` tell Megatron which ranks share the gradient."""
        values = torch.empty(
            shape, dtype=dtype or self.config.params_dtype, device=torch.cuda.current_device()
        )
        parameter = nn.Parameter(values)
        vars(parameter).update(marks)
        return parameter

    def first_linear(self, outputs: int, bias: bool = False) -> Any:
        """It opens a residual branch, and TP splits its outputs."""
        if self.quantizes:
            own_bias = self.parameter(outputs // self.groups.tp.size()) if bias else None
            return self._quantized(self.config.hidden_size, outputs, True, own_bias)
        kind = self.backend.norm_and_column_linear if self.fuses_norms else self.backend.column_linear
        return self._linear(kind, self.config.hidden_size, outputs, bias=bias, gather_output=False)

    def inner_linear(self, inputs: int, outputs: int) -> Any:
        """TP splits its outputs. Each rank has the whole input, and gets its own part of that gradient."""
        config, groups = copy.copy(self.config), copy.copy(self.groups)
        config.sequence_parallel, groups.tp = False, groups.pos_embd  # That group is this rank alone.
        outputs //= self.groups.tp.size()
        if self.quantizes:
            return QuantizedLinear(inputs, outputs, True, None, groups, sequence_parallel=False)
        alone = replace(self, config=config, ranks=replace(self.ranks, collection=groups))
        return alone._linear(self.backend.column_linear, inputs, outputs, bias=False, gather_output=False)

    def last_linear(self, inputs: int, bias: bool = False) -> Any:
        """It closes a residual branch. TP splits its inputs, and sums its outputs."""
        outputs = self.config.hidden_size
        if self.quantizes:
            own_bias = self.parameter(outputs, sequence_parallel=True) if bias else None
            return self._quantized(inputs, outputs, False, own_bias)
        return self._linear(self.backend.row_linear, inputs, outputs, bias=bias, input_is_parallel=True)

    def residual_norm(self) -> Any:
        return no_norm if self.fuses_norms else self.norm(self.backend.residual_norm)

    def norm(self, kind: Any) -> Any:
        return kind(self.config, self.config.hidden_size, self.config.layernorm_epsilon)

    def maybe_recomputed(self, function: Any, hidden: Tensor) -> Tensor:
        if self.is_selective and hidden.requires_grad:
            return precision_aware_checkpoint(function, self.config, self.groups.tp, hidden)
        return function(hidden)

    def _quantized(self, inputs: int, outputs: int, splits_outputs: bool, bias: Any) -> QuantizedLinear:
        return QuantizedLinear(
            inputs, outputs, splits_outputs, bias, self.groups, self.config.sequence_parallel
        )

    def _linear(self, kind: Any, inputs: int, outputs: int, **options: Any) -> Any:
        if self.whole_linear is not None and kind is not self.backend.norm_and_column_linear:
            return self.whole_linear(
                self.parameter(outputs, inputs), self.parameter(outputs) if options["bias"] else None
            )
        options |= {"config": self.config, "init_method": self.config.init_method, "skip_bias_add": False}
        return kind(
            inputs, outputs, is_expert=False, tp_group=self.groups.tp, pg_collection=self.groups, **options
        )


def no_norm(hidden: Tensor) -> tuple[Tensor, Tensor]:
    """It stands for the norm that opens a branch, where the branch holds that norm itself."""
    return hidden, hidden
