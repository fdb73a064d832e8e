"""A weighted sum of preference losses."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from hydra.utils import get_class
from torch import Tensor, nn

from nemo_lite.config.loss_options import check_options, packaged_losses
from nemo_lite.losses.inputs import PairLogProbs


class MixLoss(nn.Module):
    """`weights` maps names of `conf/loss/` to weights.

    Each member takes those of the shared options that it has; None leaves it its own default.
    """

    def __init__(self, *, weights: Mapping[str, float], beta: float | None = None, **shared: Any) -> None:
        super().__init__()
        options = {key: value for key, value in ({"beta": beta} | shared).items() if value is not None}
        check_options("mix", {"weights": dict(weights), **options})
        self.weights, self.ld_alpha = dict(weights), options.get("ld_alpha")
        self.members = nn.ModuleDict({name: _build_member(name, options) for name in weights})
        self.beta = next(iter(self.members.values())).beta  # It scales the logged rewards.
        self.needs_reference = any(member.needs_reference for member in self.members.values())
        self.needs_prompt = any(getattr(member, "needs_prompt", False) for member in self.members.values())

    def forward(self, pairs: PairLogProbs) -> Tensor:
        terms = [weight * self.members[name](pairs) for name, weight in self.weights.items()]
        return torch.stack(terms).sum(0)


def _build_member(name: str, options: dict[str, Any]) -> nn.Module:
    member = get_class(packaged_losses()[name]["_target_"])
    if name in ("robust", "udpo"):  # conf/loss/mix.yaml gives a new run their own default.
        options = {"label_smoothing": 0.0} | options
    return member(**{field.name: options[field.name] for field in fields(member) if field.name in options})
