"""Supervised fine-tuning: the weighted mean of a token loss over the global batch's targets."""

import torch
from torch import Tensor, nn

from nemo_lite.batching.targets import Targets, TokenGradient, TokenTerms
from nemo_lite.config.task_specs import SFT
from nemo_lite.losses import TokenLogProbs
from nemo_lite.tasks.base import Scored, Task, Totals, losses_of, slopes_of

LOSS, LOG_PROB, HITS = range(3)  # The columns of the outputs.


class SFTTask(Task):
    spec = SFT

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.token_loss = loss

    @property
    def terms(self) -> TokenTerms:
        def columns(log_probs: Tensor, is_hit: Tensor, targets: Targets) -> Tensor:
            return torch.stack([self._weighted_losses(log_probs, targets), log_probs.detach(), is_hit], 1)

        return TokenTerms(HITS + 1, columns)

    def token_gradient(self, totals: Totals) -> TokenGradient:
        @torch.enable_grad()
        def gradient(log_probs: Tensor, targets: Targets) -> Tensor:
            total = self._weighted_losses(log_probs.requires_grad_(), targets).sum()
            return slopes_of(total / totals.weight, log_probs)

        return gradient

    def _weighted_losses(self, log_probs: Tensor, targets: Targets) -> Tensor:
        inputs = TokenLogProbs(policy=log_probs, tokens=targets.tokens)
        return losses_of(self.token_loss, inputs, len(targets), "target token") * targets.weights

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        return scored.outputs[..., LOSS].sum() / totals.weight

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        means = scored.outputs.double().sum((0, 1)) / scored.target_counts.double().sum()
        return {"token_accuracy": means[HITS], "perplexity": (-means[LOG_PROB]).exp()}
