"""What a step's routing adds up to. `routed` [layers, 2, E] holds the routers' tallies over all its rows."""

from torch import Tensor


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
