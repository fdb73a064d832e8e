"""What every part of a layer is built from, and what it is handed with each micro-batch."""

from dataclasses import dataclass, field
from typing import Any

from megatron.core.activation_policy.recompute.checkpointing import precision_aware_checkpoint
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.batching.micro_batch import AttentionSpans
from nemo_lite.families.layers import Rope


@dataclass
class BatchContext(PackedSeqParams):
    """This travels with the call, not on a module, as a pipeline has several micro-batches in flight."""

    spans: AttentionSpans | None = None
    rotations: dict[Rope, tuple[Tensor, Tensor]] = field(
        default_factory=dict
    )  # Each token's cosines and sines.
    read: Tensor | None = None  # The tokens whose final hidden state is needed. None keeps them all.


@dataclass(frozen=True)
class Parts:
    """Builds a back end's linear layers and norms for this rank."""

    backend: Backend
    config: Any  # Megatron's TransformerConfig.
    groups: Any  # Megatron's ProcessGroupCollection.
    fuses_norms: bool  # Whether a branch's first linear layer holds the norm before it.
    is_selective: bool  # Whether the insides of attention and the MLP are recomputed.

    def first_linear(self, outputs: int, bias: bool = False) -> Any:
        """It opens a residual branch, and TP splits its outputs."""
        kind = self.backend.norm_and_column_linear if self.fuses_norms else self.backend.column_linear
        return self._linear(kind, self.config.hidden_size, outputs, bias=bias, gather_output=False)

    def last_linear(self, inputs: int) -> Any:
        """It closes a residual branch. TP splits its inputs, and sums its outputs."""
        kind = self.backend.row_linear
        return self._linear(kind, inputs, self.config.hidden_size, bias=False, input_is_parallel=True)

    def residual_norm(self) -> Any:
        if self.fuses_norms:
            return lambda hidden: (hidden, hidden)
        return self.backend.residual_norm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)

    def head_norm(self, head_dim: int) -> Any:
        norm = self.backend.norm(self.config, head_dim, self.config.layernorm_epsilon)
        norm.weight.sum_gradients_across_tp_domain = True  # Each TP rank sees only its own heads.
        return norm

    def maybe_recomputed(self, function: Any, hidden: Tensor) -> Tensor:
        if self.is_selective and hidden.requires_grad:
            return precision_aware_checkpoint(function, self.config, self.groups.tp, hidden)
        return function(hidden)

    def _linear(self, kind: Any, inputs: int, outputs: int, **options: Any) -> Any:
        options |= {"config": self.config, "init_method": self.config.init_method, "skip_bias_add": False}
        return kind(
            inputs, outputs, is_expert=False, tp_group=self.groups.tp, pg_collection=self.groups, **options
        )
