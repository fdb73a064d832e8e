"""The whole layer. No token is dropped, however uneven the experts' load is."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn

from nemo_lite.backends.base import Backend
from nemo_lite.backends.torch_layers import RMSNorm
from nemo_lite.families.layers import Experts
from nemo_lite.model.factory import BatchContext, LayerFactory
from nemo_lite.model.mlp import GatedMlp
from nemo_lite.model.moe.experts import LocalExperts
from nemo_lite.model.moe.router import Router


class MixtureOfExperts(nn.Module):
    def __init__(self, experts: Experts, layer: int, factory: LayerFactory) -> None:
        super().__init__()
        self.backend, self.layout, self.group = factory.backend, factory.ranks.layout, factory.ranks.experts
        self.local_count = experts.count // self.layout.ep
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
        if self.layout.expert_tp > 1:
            choices, weights = self._as_slices(choices), weights.repeat_interleave(self.layout.expert_tp, 1)
        order = _Order(choices, self.local_count * self.group.size(), self.backend)
        run = self.experts if self.group.size() == 1 else self._run_on_owners
        return order.collect(run(order.spread(tokens), order.sort(weights), order.ends)).unsqueeze(1)

    def _as_slices(self, choices: Tensor) -> Tensor:
        """An expert's slices add up to it, so a token chooses each slice as if it were an expert.

        They are numbered rank by rank.
        """
        slices = self.layout.expert_tp
        owners = choices[..., None] // self.local_count * slices + torch.arange(slices, device=choices.device)
        return (owners * self.local_count + choices[..., None] % self.local_count).flatten(1)

    def _run_on_owners(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Send the rows to their experts' ranks and fetch the results.

        Each exchange's backward is its reverse.
        """
        sent = ends.diff(prepend=ends.new_zeros(1))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        # The host must know the sizes, so this is the layer's one wait for the device.
        to_each, from_each = torch.stack([sent, received]).view(2, self.group.size(), -1).sum(2).tolist()
        rows, weights = (all_to_all(self.group, each, from_each, to_each) for each in (rows, weights))
        # The rows arrive rank by rank, and must be sorted by expert again.
        experts = torch.arange(len(received), device=received.device) % self.local_count
        experts = experts.repeat_interleave(received, output_size=len(rows))
        order = _Order(experts[:, None], self.local_count, self.backend)
        results = order.collect(self.experts(order.spread(rows), order.sort(weights), order.ends))
        return all_to_all(self.group, results, to_each, from_each)


class ExpertsWithOwnNorms(MixtureOfExperts):
    """It is given the residual itself."""

    def __init__(self, experts: Experts, layer: int, factory: LayerFactory) -> None:
        super().__init__(experts, layer, factory)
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


class _Order:
    """The choices [T, K] as T·K rows, sorted by expert. Nothing here waits for the device."""

    def __init__(self, choices: Tensor, count: int, backend: Backend) -> None:
        # A radix sort takes a pass for each byte of its keys.
        experts, self._order = choices.flatten().short().sort(stable=True)
        numbers = torch.arange(count, dtype=experts.dtype, device=experts.device)
        self.ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        rows = torch.arange(len(experts), device=experts.device)
        # These are each token's rows, and each row's token.
        self._rows = torch.empty_like(rows).scatter_(0, self._order, rows).view_as(choices)
        self._tokens = self._order[:, None] // choices.shape[1]
        self._backend = backend

    def sort(self, weights: Tensor) -> Tensor:
        return weights.flatten().gather(0, self._order)

    def spread(self, tokens: Tensor) -> Tensor:
        return _SumRows.apply(tokens, self._tokens, self._rows, self._backend)

    def collect(self, rows: Tensor) -> Tensor:
        return _SumRows.apply(rows, self._rows, self._tokens, self._backend)


class _SumRows(torch.autograd.Function):
    """Spreading and collecting are each other's backward pass.

    Both only read, so no sum depends on timing.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, reverse_places: Tensor, backend: Backend) -> Tensor:
        ctx.reverse_places, ctx.backend = reverse_places, backend
        return backend.sum_rows(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.backend.sum_rows(grad, ctx.reverse_places), None, None, None
