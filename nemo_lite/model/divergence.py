"""The output layer's measure in distillation. Both models' logits exist only a chunk at a time."""

from typing import Any

import torch
from torch import Tensor

from nemo_lite.backends.torch_divergence import Logits
from nemo_lite.model.log_probs import LocalWeight


class Divergence:
    """For one micro-batch. The gradient of a chunk must be asked for right after its values."""

    def __init__(self, hidden: Tensor, head: LocalWeight, beta: float, kernels: Any) -> None:
        """`head` is the teacher's, split as the student's is. Its `real` columns are those that both have."""
        self._hidden, self._head, self._beta, self._kernels = hidden, head, beta, kernels
        self._latest: tuple[Logits, Logits, Tensor] | None = None

    def values(self, layer: LocalWeight, chunk: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        head, beta, self._latest = self._head, self._beta, None
        theirs = head.logits(self._hidden[chunk], logits.new_empty(len(logits), len(head.weight)))
        sides = (logits, layer.cap), (theirs, head.cap)
        local = torch.stack([layer.backend.log_sum_exp(values, head.real, cap) for values, cap in sides])
        shares = layer.of_all_ranks(local)
        totals, largest = shares[:, :, 0].logsumexp(0), shares[:, :, 1].amax(0)
        student, teacher = (
            Logits(values, totals[i], largest[i], cap) for i, (values, cap) in enumerate(sides)
        )
        sums = layer.of_all_ranks(self._kernels.sums(student, teacher, head.real, beta))
        own_kl, their_kl, agreeing = sums.sum(0)
        self._latest = student, teacher, own_kl
        divergences = own_kl + their_kl if beta in (0, 1) else (1 - beta) * own_kl + beta * their_kl
        return divergences, agreeing > 0

    def logit_gradients(self, layer: LocalWeight, chunk: slice, logits: Tensor, upstream: Tensor) -> Tensor:
        assert self._latest is not None
        student, teacher, own_kl = self._latest
        return self._kernels.logit_gradients(student, teacher, self._head.real, self._beta, own_kl, upstream)

    def release(self) -> None:
        self._latest = None
