"""What a step's routing adds up to. `routed` [layers, 2, E] holds the routers' tallies over all its rows."""

from typing import Any

import torch
from torch import Tensor

from nemo_lite.batching.micro_batch import send


def add_tallies(routed: Tensor, noted: dict[int, tuple[Tensor, Any]], uses: Tensor) -> None:
    """Add what the routers have `noted` of one micro-batch, all layers at once. Padding has no `uses`."""
    choices, sums = zip(*noted.values(), strict=True)
    stacked, tallies = torch.stack(choices), routed.new_zeros(len(noted), *routed.shape[1:])
    tallies[:, 0].scatter_add_(1, stacked.flatten(1), uses.double()[:, None].expand_as(stacked).flatten(1))
    if sums[0] is not None:
        tallies[:, 1] = torch.stack(sums)
    routed.index_add_(0, send(torch.tensor(list(noted)), routed.device), tallies)


def balance_loss(routed: Tensor, chosen: int) -> tuple[Tensor, Tensor]:
    """transformers' load-balancing loss, and its gradient with respect to one token's probabilities.

    The loss is E · Σ (choices per token) · (mean probability), with all layers' tokens pooled. Choices have
    no gradient, so once they are counted the loss is a plain sum over tokens, whichever rank holds them.
    """
    choices, probabilities = routed.sum(0)
    tokens = choices.sum() / chosen
    gradient = len(choices) * choices / tokens**2
    return (gradient * probabilities).sum(), gradient.float()


def imbalance(routed: Tensor) -> float:
    """The busiest expert's tokens over the mean of its layer's, averaged over the layers.

    An even load gives 1.
    """
    choices = routed[:, 0][routed[:, 0].any(1)]
    return (choices.amax(1) / choices.mean(1)).mean().item()
