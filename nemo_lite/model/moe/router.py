"""Which experts each token chooses, with what weights, and the statistics of those choices."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_lite.families.layers import Experts
from nemo_lite.model.factory import BatchContext, LayerFactory


class Router(nn.Module):
    def __init__(self, experts: Experts, layer: int, factory: LayerFactory) -> None:
        super().__init__()
        self.experts, self.layer, self.tp = experts, layer, factory.groups.tp
        # Each TP rank routes other tokens, so the gradient is summed over them.
        self.weight = factory.parameter(experts.count, factory.config.hidden_size, sequence_parallel=True)
        if experts.routing.has_selection_bias:
            self.selection_bias = factory.parameter(experts.count, dtype=torch.float32)
        if experts.has_biases:
            self.bias = factory.parameter(experts.count, sequence_parallel=True)
        if experts.has_own_norms:
            self.input_gain = factory.parameter(factory.config.hidden_size, sequence_parallel=True)
            self.expert_scales = factory.parameter(experts.count, sequence_parallel=True)
        self.eps = factory.config.layernorm_epsilon
        self.adapter: nn.Module | None = None
        self.choose = BestExperts(experts)

    def forward(self, hidden: Tensor, context: BatchContext) -> tuple[Tensor, Tensor]:
        """[T, H] in; the chosen experts and their fp32 weights out, each [T, K]."""
        routing = self.experts.routing
        logits = self._logits(hidden)
        # The shares of the chosen experts in a softmax are the softmax of their own logits.
        is_short_cut = routing.scores == "softmax" and routing.renormalizes
        is_short_cut &= not (routing.has_selection_bias or context.has_balance_loss)
        scores = (
            logits
            if is_short_cut
            else logits.softmax(-1)
            if routing.scores == "softmax"
            else logits.sigmoid()
        )
        selection_scores = scores.detach() + self.selection_bias if routing.has_selection_bias else logits
        choices = self.choose(selection_scores.detach(), context)
        if context.routes is not None:
            given = self.mine(context.routes[:, self.layer])
            choices = choices.where(given < 0, given)
        if context.cache is not None and context.cache.chosen is not None:
            context.cache.chosen[self.layer] = choices
        if context.routed is not None and self.layer not in context.routed:  # A recomputation counts nothing.
            sums = None
            if context.has_balance_loss:
                sums = (scores.detach() * self.mine(context.batch.uses)[:, None]).sum(0)
            context.routed[self.layer] = choices, sums
        if context.balance_gradient is not None:
            scores = _AddGradient.apply(scores, self.mine(context.batch.uses), context.balance_gradient)
        weights = scores.gather(1, choices)
        if is_short_cut:
            weights = weights.softmax(-1)
        elif routing.renormalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if self.experts.has_own_norms:
            weights = weights * self.expert_scales.float().expand_as(scores).gather(1, choices)
        return choices, weights if routing.scale == 1 else weights * routing.scale

    def mine(self, per_token: Tensor) -> Tensor:
        """The part of a micro-batch's tokens that SP gives this rank."""
        return per_token.chunk(self.tp.size())[self.tp.rank()]

    def _logits(self, hidden: Tensor) -> Tensor:
        if self.experts.has_own_norms:
            hidden = nn.functional.rms_norm(hidden, self.input_gain.shape, self.input_gain, self.eps)
        logits = _Logits.apply(hidden, self.weight)
        if self.adapter is not None:
            logits = logits + self.adapter(hidden)
        if self.experts.has_own_norms:
            logits = logits * hidden.shape[1] ** -0.5
        return logits + self.bias if self.experts.has_biases else logits


class BestExperts(nn.Module):
    """This is a module so that `verify` can watch the choices with a hook."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.chosen, self.groups = experts.chosen, experts.routing.groups
        self.chosen_groups = experts.routing.chosen_groups

    def forward(self, scores: Tensor, context: BatchContext) -> Tensor:
        """A token chooses the experts with the highest scores, within its best groups."""
        if self.chosen_groups != self.groups:
            groups = scores.unflatten(1, (self.groups, -1))
            worst = self._of_groups(scores).topk(self.groups - self.chosen_groups, largest=False).indices
            scores = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(
                1
            )
        return scores.topk(self.chosen, sorted=False).indices

    def margin_of_groups(self, scores: Tensor) -> Tensor | None:
        """By how much each token's last chosen group beat the next."""
        if self.chosen_groups == self.groups:
            return None
        best = self._of_groups(scores).topk(self.chosen_groups + 1).values
        return best[:, -2] - best[:, -1]

    def _of_groups(self, scores: Tensor) -> Tensor:
        """A group is as good as its two best experts."""
        return scores.unflatten(1, (self.groups, -1)).topk(2).values.sum(-1)


class _Logits(torch.autograd.Function):
    """The product keeps its fp32 sums.

    Rounded to bf16, they would change the choice of a few tokens in a hundred.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight)
        if hidden.is_cuda and hidden.dtype != torch.float32:
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return hidden.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight, None if hidden is None else grad.T @ hidden


class _AddGradient(torch.autograd.Function):
    """The balance loss is linear in each token's scores, so its gradient is simply added to theirs."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, uses: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(uses, gradient)
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.addr(*ctx.saved_tensors), None, None
