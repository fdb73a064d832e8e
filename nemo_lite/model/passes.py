"""What the engine tells the model about one pass over a step, and what the model notes for it."""

from dataclasses import dataclass

from torch import Tensor

from nemo_lite.batching.targets import TokenGradient


@dataclass(frozen=True)
class Pass:
    """It is the same for all micro-batches."""

    token_gradient: TokenGradient | None = None
    routed: Tensor | None = None  # If this is set, the routers add their tallies to it, as in `balance`.
    balance_gradient: Tensor | None = None  # d loss / d (a token's probability of each expert)
    log_probs: Tensor | None = None  # [the step's targets]. If this is set, the readout fills in its own.
    # If this is set, no logits are made. The readout appends each micro-batch's inputs to the output layer.
    hidden: list[Tensor] | None = None
