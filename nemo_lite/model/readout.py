"""Hidden states in, per-sequence numbers out. This hook owns every collective that takes.

The result, [rows, sequences, width] in fp32, is the same on all TP and CP ranks.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.model.log_probs import OutputLayer
from nemo_lite.model.passes import Pass
from nemo_lite.parallel.collectives import sum_over
from nemo_lite.parallel.groups import ProcessGroups


class ScoreHead(nn.Module):
    def __init__(self, hidden_size: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.empty(outputs, hidden_size, dtype=dtype, device=torch.cuda.current_device())
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.float() @ self.weight.float().T


@dataclass(frozen=True)
class Readout:
    """`GPTModel`'s `output_processor` for one micro-batch."""

    batch: MicroBatch
    groups: ProcessGroups
    output_layer: OutputLayer
    this_pass: Pass
    has_head: bool
    has_experts: bool
    logit_scale: float

    @property
    def kept(self) -> Tensor | None:
        """The tokens that the last layer hands on, in this order.

        None means all of them: SP needs equal parts, and a router's statistics count every token.
        """
        if self.groups.layout.sequence_parallel or self.has_experts:
            return None
        return self.batch.last_tokens.clamp(min=0) if self.has_head else self.batch.targets.sources

    def __call__(self, hidden_states: Tensor, output_layer: Any, output_weight: Any, **_: Any) -> Tensor:
        hidden = hidden_states.squeeze(1)
        if self.has_head:
            numbers = output_layer(self._last_hidden(hidden))
        else:
            numbers = self._sums_of_terms(
                hidden, output_layer.weight if output_weight is None else output_weight
            )
        # After the head, not before it: DDP adds the CP ranks' gradients, so each must hold only its part.
        numbers = sum_over(numbers, self.groups.collection.cp).float()
        return numbers.view(len(self.batch.rows), self.batch.sequences_per_row, numbers.shape[1])

    def _last_hidden(self, hidden: Tensor) -> Tensor:
        """Each sequence's last hidden state, or zeros where another CP rank holds it."""
        tp, last_tokens = self.groups.collection.tp, self.batch.last_tokens
        if self.kept is not None:
            return hidden[: len(last_tokens)].where((last_tokens >= 0)[:, None], 0)
        index = last_tokens - tp.rank() * len(hidden)
        is_here = (index >= 0) & (index < len(hidden))
        return sum_over(hidden.index_select(0, index * is_here).where(is_here[:, None], 0), tp)

    def _sums_of_terms(self, hidden: Tensor, weight: Tensor) -> Tensor:
        batch, targets, tp = self.batch, self.batch.targets, self.groups.collection.tp
        # Each TP rank scores all targets on its share of the vocabulary, so backward sums over TP.
        if self.groups.layout.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=tp)
            sources = hidden.index_select(0, targets.sources)
        else:
            is_whole = self.kept is None
            sources = hidden.index_select(0, targets.sources) if is_whole else hidden[: len(targets)]
            sources = tensor_parallel.copy_to_tensor_model_parallel_region(sources, group=tp)
        if self.logit_scale != 1:  # The output layer is linear, so scaling its input scales the logits.
            sources = sources * self.logit_scale
        # In float64 the order of a GPU's atomic additions leaves no trace.
        sums = sources.new_zeros(len(batch.last_tokens), batch.terms.width, dtype=torch.float64)
        if self.this_pass.hidden is not None:
            self.this_pass.hidden.append(sources.to(weight.dtype, copy=True))  # A view would hold all tokens.
            return sums
        layer = replace(self.output_layer, temperature=batch.terms.temperature)
        log_probs, is_hit = layer.log_probs(
            sources, weight, targets, self.this_pass.token_gradient, batch.teacher
        )
        if self.this_pass.log_probs is not None and tp.rank() == 0:
            self.this_pass.log_probs.index_copy_(0, targets.numbers, log_probs.detach())
        return sums.index_add(0, targets.sequences, batch.terms.of(log_probs, is_hit, targets).double())
