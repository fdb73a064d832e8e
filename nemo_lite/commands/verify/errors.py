"""How far a step is from the exact one, and how far it may be."""

import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_lite.commands.verify.expected import Expected

FP32_TOLERANCE = 1e-5  # This leaves room only for the order of sums.
_MANY_VALUES = 1024


@dataclass(frozen=True)
class Errors:
    """Each is relative to the exact value, except that a loss below 1 counts as 1."""

    loss: float
    norm: float
    gradients: dict[str, float]


def norm_of(gradients: dict[str, Tensor]) -> float:
    return math.hypot(*(gradient.double().norm() for gradient in gradients.values()))


def squares(found: Tensor, exact: Tensor) -> Tensor:
    """The squared norms of the difference and of the exact values."""
    return torch.stack([found.cpu().double() - exact, exact.double()]).view(2, -1).square().sum(1)


def gradient_errors(sums_of_squares: dict[str, Tensor], norm: float) -> dict[str, float]:
    # A gradient that is nothing beside the whole has no digits to compare.
    sizes, nothing = {name: math.sqrt(each[1]) for name, each in sums_of_squares.items()}, 1e-6 * norm
    for name, size in sizes.items():
        # The softmax cancels a bias on the keys, which leaves only rounding, of the size of its weight's.
        if size < nothing:
            sizes[name] = sizes.get(name.removesuffix("bias") + "weight", size)
    return {name: math.sqrt(each[0]) / max(sizes[name], nothing) for name, each in sums_of_squares.items()}


def tolerances(exact: Expected, rounded: Expected | None, has_reference: bool) -> Errors:
    """Twice the errors of `rounded`, which is transformers in the run's precision. None stands for fp32."""
    if rounded is None:
        return Errors(FP32_TOLERANCE, FP32_TOLERANCE, dict.fromkeys(exact.gradients, FP32_TOLERANCE))
    sums = {name: squares(rounded.gradients[name], each) for name, each in exact.gradients.items()}
    norm = norm_of(exact.gradients)
    errors = gradient_errors(sums, norm)
    # The error of a few values can be small by chance, so a small tensor is held to the worst of all.
    # An expert that no token chose has no error, and of 256 experts most may be idle.
    usual, worst = statistics.median(filter(None, errors.values())), max(errors.values())
    gradients = {
        name: 2 * (max(error, usual) if exact.gradients[name].numel() >= _MANY_VALUES else worst)
        for name, error in errors.items()
    }
    whole = math.sqrt(sum(each[0] for each in sums.values())) / norm
    return Errors(2 * _loss_error(exact, rounded, has_reference), 2 * whole, gradients)


def _loss_error(exact: Expected, rounded: Expected, has_reference: bool) -> float:
    """The loss is one number, in which transformers' errors may happen to cancel. So two terms are added.

    They are two standard deviations of the errors' sum, and a shift of all readings by half their mean error,
    because tokens that are alike round alike.
    """
    errors = rounded.readings - exact.readings
    deviation = (exact.slopes * errors).norm() * math.sqrt(1 + has_reference)
    shift = exact.slopes.sum().abs() * errors.abs().mean() / 2
    return (abs(rounded.loss - exact.loss) + (2 * deviation + shift).item()) / max(abs(exact.loss), 1)
