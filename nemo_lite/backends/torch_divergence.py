"""The divergence between a student's and a teacher's chunk of logits, in plain torch.

With M = βT + (1 - β)S, it is β KL(T‖M) + (1 - β) KL(S‖M). At β = 0 it is KL(T‖S), and at β = 1 KL(S‖T).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_lite.backends.torch_layers import capped


class Logits(NamedTuple):
    """This rank's share of the vocabulary. The two numbers for each row cover all of it."""

    values: Tensor  # [T, width], before the cap
    totals: Tensor  # The log-sum-exp, after the cap.
    largest: Tensor  # Before the cap.
    cap: float | None


def _log_probs(student: Logits, teacher: Logits, real: int, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    ours, theirs = (
        capped(each.values[:, :real].float(), each.cap) - each.totals[:, None] for each in (student, teacher)
    )
    if beta in (0, 1):
        return ours, theirs, theirs if beta else ours
    return ours, theirs, torch.logaddexp(theirs + math.log(beta), ours + math.log1p(-beta))


def sums(student: Logits, teacher: Logits, real: int, beta: float) -> Tensor:
    """[3, T], over the first `real` columns: KL(S‖M), KL(T‖M), and the tokens that both find likeliest."""
    ours, theirs, mixture = _log_probs(student, teacher, real, beta)
    best, their_best = (each.values[:, :real] >= each.largest[:, None] for each in (student, teacher))
    divergences = [(each.exp() * (each - mixture)).sum(1) for each in (ours, theirs)]
    return torch.stack([*divergences, (best & their_best).sum(1)])


def logit_gradients(
    student: Logits, teacher: Logits, real: int, beta: float, own_kl: Tensor, upstream: Tensor
) -> Tensor:
    """The gradient of the student's logits, written over them. `own_kl` is KL(S‖M), of all ranks."""
    ours, theirs, mixture = _log_probs(student, teacher, real, beta)
    if beta:
        slopes = (1 - beta or 1) * ours.exp() * (ours - mixture - own_kl[:, None])
    else:
        slopes = ours.exp() - theirs.exp()
    if student.cap is not None:
        slopes *= 1 - ((ours + student.totals[:, None]) / student.cap) ** 2
    student.values[:, :real], student.values[:, real:] = slopes * upstream[:, None], 0
    return student.values
