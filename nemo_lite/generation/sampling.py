"""From logits to tokens, for our layers and for transformers' alike."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_lite.config.schema import GenerateSettings


def stream_key(seed: tuple[int, ...]) -> list[int]:
    """Two numbers of 31 bits, from which all of a reply's randomness follows."""
    return (np.random.SeedSequence([part % 2**64 for part in seed]).generate_state(2) >> 1).tolist()


def sample(
    logits: Tensor, keys: Tensor, counts: Tensor, settings: GenerateSettings, draw: Callable[..., Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-probability and the entropy, before `top_p` and the like narrow the choice.

    `keys` [2, rows] are the rows' `stream_key`s, `counts` their tokens so far, and `draw` the back end's.
    """
    floors = _least_logits(logits, settings) if settings.temperature else None
    return draw(logits, floors, keys, counts, settings.temperature)


def _least_logits(logits: Tensor, settings: GenerateSettings) -> Tensor | None:
    """The least logit that each row may draw. The filters apply in vLLM's order, and keep all of a tie."""
    top_k = settings.top_k if 0 < settings.top_k < logits.shape[1] else None
    if top_k is None and settings.top_p == 1 and not settings.min_p:
        return None
    gap = settings.temperature * float(np.log(settings.min_p)) if settings.min_p else -torch.inf
    floors = logits.amax(1).float() + gap
    if top_k is not None:
        floors = floors.maximum(logits.topk(top_k).values[:, -1])
    if settings.top_p == 1:
        return floors
    ranked = logits.sort(descending=True).values.float()
    shares = (ranked / settings.temperature).masked_fill_(ranked < floors[:, None], -torch.inf).softmax(1)
    last = (shares.cumsum(1) < settings.top_p).sum(1, keepdim=True).clamp(max=logits.shape[1] - 1)
    return floors.maximum(ranked.gather(1, last)[:, 0])
