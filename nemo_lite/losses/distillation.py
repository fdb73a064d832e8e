"""Distillation's loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_lite.losses.base import Loss


@dataclass(eq=False, kw_only=True)
class JSDLoss(Loss):
    """The generalized Jensen-Shannon divergence (Agarwal et al. 2024, arXiv:2306.13649).

    Training takes the options from here, and computes the same a chunk of logits at a time.
    """

    beta: float = 1.0
    temperature: float = 1.0

    def forward(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """One divergence for each row of the logits [targets, vocabulary]."""
        size = min(student_logits.shape[1], teacher_logits.shape[1])
        student, teacher = (
            (logits[:, :size] / self.temperature).log_softmax(1)
            for logits in (student_logits, teacher_logits)
        )
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)
