"""The whole layer. No token is dropped, however uneven the experts' load is."""

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from nemo_lite.backends.torch_layers import RMSNorm
from nemo_lite.families.layers import Experts
from nemo_lite.model.factory import BatchContext, LayerFactory
from nemo_lite.model.mlp import GatedMlp
from nemo_lite.model.moe.experts import LocalExperts
from nemo_lite.model.moe.order import Order
from nemo_lite.model.moe.peers import Alone, Peers
from nemo_lite.model.moe.router import Router

_AUTOGRAD = ModuleTracker()  # It tells whether a backward pass is running.


class MixtureOfExperts(nn.Module):
    def __init__(self, experts: Experts, layer: int, factory: LayerFactory, is_only_added: bool) -> None:
        """`is_only_added` says that the layer does nothing with the result but add it to the residual."""
        super().__init__()
        self.backend, self.ranks, self.layout = factory.backend, factory.ranks, factory.ranks.layout
        self.local_count, self.is_only_added = experts.count // self.layout.ep, is_only_added
        self.router, self.experts = Router(experts, layer, factory), LocalExperts(experts, factory)
        self.shared = GatedMlp(experts.shared, factory) if experts.shared else None
        self.shared_gate = None
        if experts.shared_is_gated:
            self.shared_gate = factory.parameter(1, factory.config.hidden_size, sequence_parallel=True)

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        result = self._routed(hidden, hidden, context)
        if self.shared is None:
            return result
        shared = self.shared(hidden, context)
        if self.shared_gate is None:
            return result + shared
        return result.addcmul(shared, (hidden @ self.shared_gate.T).sigmoid())

    def _routed(self, hidden: Tensor, for_the_router: Tensor, context: BatchContext) -> Tensor:
        tokens = hidden.squeeze(1)
        choices, weights = self.router(for_the_router.squeeze(1), context)
        # No gradient depends on a sum's terms, so a recomputation need not make the result.
        is_read = not (self.is_only_added and _AUTOGRAD.is_bw)
        if self.layout.expert_ranks == 1:
            result = self.experts(tokens, choices, weights, Alone(), is_read)
        elif self.layout.gathers_for_experts(choices.shape[1]):
            result = self.experts(tokens, choices, weights, self._peers(len(tokens), context), is_read)
        else:
            result = self._run_on_owners(tokens, choices, weights, is_read)
        return result.unsqueeze(1)

    def _peers(self, tokens: int, context: BatchContext) -> Peers:
        if context.most_tokens is None:  # The hosts agree on this once for a micro-batch.
            dist.all_reduce(most := torch.tensor(tokens), dist.ReduceOp.MAX, self.ranks.experts_control)
            context.most_tokens = int(most)
        first_expert = self.ranks.collection.ep.rank() * self.local_count
        peers = Peers(self.ranks.experts, first_expert, tokens, context.most_tokens)
        if torch.is_grad_enabled() and not _AUTOGRAD.is_bw:
            peers.earlier, context.latest_peers = context.latest_peers, peers
        return peers

    def _as_slices(self, choices: Tensor) -> Tensor:
        """An expert's slices add up to it, so a token chooses each slice as if it were an expert.

        They are numbered rank by rank.
        """
        slices = self.layout.expert_tp
        owners = choices[..., None] // self.local_count * slices + torch.arange(slices, device=choices.device)
        return (owners * self.local_count + choices[..., None] % self.local_count).flatten(1)

    def _run_on_owners(self, tokens: Tensor, choices: Tensor, weights: Tensor, is_read: bool) -> Tensor:
        """Send each row to its expert's rank alone, and fetch the result."""
        group = self.ranks.experts
        if self.layout.expert_tp > 1:
            choices, weights = self._as_slices(choices), weights.repeat_interleave(self.layout.expert_tp, 1)
        order = Order.of(choices, self.local_count * group.size())
        sent = order.ends.diff(prepend=order.ends.new_zeros(1))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        sizes = torch.stack([sent, received]).view(2, group.size(), -1).sum(2)
        rows, weights = order.spread(tokens, self.backend), weights.view(-1, 1).index_select(0, order.choices)
        to_each, from_each = sizes.tolist()  # This is the layer's one wait for the device.
        rows, weights = (all_to_all(group, each, from_each, to_each) for each in (rows, weights))
        experts = torch.arange(len(received), device=received.device) % self.local_count
        experts = experts.repeat_interleave(received, output_size=len(rows))
        results = self.experts(rows, experts[:, None], weights, Alone(), is_read)
        return order.collect(all_to_all(group, results, to_each, from_each), self.backend)


class ExpertsWithOwnNorms(MixtureOfExperts):
    """It is given the residual itself."""

    def __init__(self, experts: Experts, layer: int, factory: LayerFactory) -> None:
        super().__init__(experts, layer, factory, is_only_added=False)
        self.before_shared, self.before_experts = (
            factory.norm(factory.backend.residual_norm) for _ in range(2)
        )
        self.after_shared, self.after_experts = (
            factory.norm(RMSNorm),
            factory.norm(factory.backend.closing_norm),
        )

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        assert self.shared is not None
        for_shared, hidden = self.before_shared(hidden)
        for_experts, hidden = self.before_experts(hidden)
        shared = self.after_shared(self.shared(for_shared, context))
        return self.after_experts(self._routed(for_experts, hidden, context), shared)
