"""SFT's losses. Each returns one term for each target token."""

from torch import Tensor

from nemo_lite.losses.base import Loss
from nemo_lite.losses.inputs import TokenLogProbs


class NLLLoss(Loss):
    """The negative log-likelihood."""

    def forward(self, targets: TokenLogProbs) -> Tensor:
        return -targets.policy


class DFTLoss(Loss):
    """Dynamic fine-tuning (Wu et al. 2025, arXiv:2508.05629): each token's NLL times its probability."""

    def forward(self, targets: TokenLogProbs) -> Tensor:
        return -targets.policy.detach().exp() * targets.policy
