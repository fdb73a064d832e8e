"""This rank's experts, as one step of autograd that keeps little and hides its exchanges behind products."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from nemo_lite.backends.base import Rows
from nemo_lite.families.layers import Experts
from nemo_lite.model.factory import LayerFactory
from nemo_lite.model.linear import already_added
from nemo_lite.model.moe.order import Order
from nemo_lite.model.moe.peers import Alone, Peers
from nemo_lite.model.quantized import dequantized, quantized_parameter


class LocalExperts(nn.Module):
    def __init__(self, experts: Experts, factory: LayerFactory) -> None:
        super().__init__()
        width, hidden = experts.width // factory.ranks.layout.expert_tp, factory.config.hidden_size
        self.gate_up = GroupedLinear(experts, 2 * width, hidden, True, factory)
        self.down = GroupedLinear(experts, hidden, width, False, factory)
        self.activation, self.backend = experts.activation, factory.backend

    def forward(
        self, tokens: Tensor, choices: Tensor, weights: Tensor, peers: Alone, is_read: bool
    ) -> Tensor:
        """The weighted sum of each token's experts. Unless it `is_read`, only its backward pass is right."""
        return _Experts.apply(tokens, weights, choices, self, peers, is_read, *self.gate_up(), *self.down())


class GroupedLinear(nn.Module):
    def __init__(
        self, experts: Experts, outputs: int, inputs: int, splits_outputs: bool, factory: LayerFactory
    ) -> None:
        super().__init__()
        count = experts.count // factory.ranks.layout.ep
        self.backend, self.splits_outputs, self.expert_tp = (
            factory.backend,
            splits_outputs,
            factory.groups.expt_tp,
        )
        self.shape = count, outputs, inputs
        # A weight lies as it is stored, unless it is quantized: NF4's blocks must run along the inputs.
        self.is_transposed = experts.is_transposed and not factory.quantizes
        # The mark has Megatron sum the gradient over the ranks that hold the same experts, and no others.
        if factory.quantizes:
            self.weight = quantized_parameter(*self.shape, is_transposed=experts.is_transposed)
        else:
            shape = (count, inputs, outputs) if self.is_transposed else self.shape
            self.weight = factory.parameter(*shape, allreduce=False)
        self.bias = factory.parameter(count, outputs, allreduce=False) if experts.has_biases else None
        self.adapter: nn.Module | None = None

    def forward(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The weight, and the A and B of a low-rank update. A bias is one more column of B."""
        a, b = (None, None) if self.adapter is None else self.adapter()
        if (bias := self.bias) is not None:
            if (
                not self.splits_outputs
            ):  # Each slice of an expert adds its share, so their gradients are summed.
                bias = (
                    copy_to_tensor_model_parallel_region(bias, group=self.expert_tp) / self.expert_tp.size()
                )
            b = bias[..., None] if b is None else torch.cat([b, bias[..., None]], 2)
        return self.weight, a, b

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """[experts, outputs, inputs]"""
        return self.weight.mT if self.is_transposed else dequantized(self.weight, dtype)


@dataclass
class _Product:
    """outputs = inputs · weightᵀ + narrow · bᵀ, on one micro-batch's rows."""

    linear: GroupedLinear
    order: Order
    a: Tensor | None
    b: Tensor | None
    narrow: Any = None  # inputs · aᵀ, and then the factor of each row's bias.
    for_narrow: Any = None

    def start(self, inputs: Rows, weights: Tensor | None = None) -> None:
        """A bias is multiplied by the choices' `weights`, if the inputs have been."""
        parts = [] if self.a is None else [self._times(inputs, self.a.mT)]
        if self.linear.bias is not None:
            ones = inputs.values.new_ones(inputs.count, 1)
            parts.append(ones if weights is None else weights.view(-1, 1)[self.order.choices].to(ones))
        self.narrow = torch.cat(parts, 1) if len(parts) > 1 else next(iter(parts), None)

    def forward(self, inputs: Rows, weights: Tensor | None = None) -> Tensor:
        self.start(inputs, weights)
        update = None if self.b is None else (self.narrow, self.b.mT)
        return self._times(inputs, self.linear.matrices(inputs.values.dtype).mT, update)

    def backward(self, grad: Rows) -> Tensor:
        self.for_narrow = None if self.b is None else self._times(grad, self.b)
        update = None if self.a is None else (self._for_adapter(), self.a)
        return self._times(grad, self.linear.matrices(grad.values.dtype), update)

    def parameter_gradients(self, grad: Rows, inputs: Rows) -> tuple[Tensor | None, ...]:
        weight, ends, add = self.linear.weight, self.order.ends, self.linear.backend.add_grouped_gradient
        if weight.requires_grad:
            add(weight.main_grad, *((inputs, grad) if self.linear.is_transposed else (grad, inputs)), ends)
        for_a, for_b = (
            None if each is None else torch.zeros_like(each, dtype=torch.float32) for each in (self.a, self.b)
        )
        if for_a is not None:
            add(for_a, Rows(self._for_adapter()), inputs, ends)
        if for_b is not None:
            add(for_b, grad, Rows(self.narrow), ends)
        return already_added(weight), for_a, for_b

    def _for_adapter(self) -> Tensor:
        return self.for_narrow if self.linear.bias is None else self.for_narrow[:, :-1].contiguous()

    def _times(self, rows: Rows, matrices: Tensor, update: Any = None) -> Tensor:
        return self.linear.backend.grouped_product(rows, matrices, self.order.ends, update)


class _Experts(torch.autograd.Function):
    """With no rows at all it still stays in the graph, as the other ranks wait for its backward pass."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor, choices: Tensor, experts: LocalExperts, peers: Alone,
        is_read: bool, *parameters: Any,
    ) -> Tensor:  # fmt: skip
        backend, factors = experts.backend, (*parameters[1:3], *parameters[4:])
        choices, weights = peers.routes(choices, weights)
        arriving = peers.gather(tokens) if is_read else None
        order, both = Order.of(choices, experts.gate_up.shape[0]), None
        first, second = _products(experts, order, factors)
        if arriving is not None:
            both = first.forward(Rows(arriving(), order.tokens))
            # The weights apply before the last product, where rows are narrow.
            inner = backend.weighted_glu(both, experts.activation, weights, order.choices, order.ends)
            rows = second.forward(Rows(inner), weights)
            result = peers.scatter(backend.sum_rows(rows, order.places, order.ends))()
        else:
            result = torch.zeros_like(tokens)
        kept: Any = tokens.contiguous(), both, first.narrow
        if isinstance(
            peers, Peers
        ):  # Most of `both` is unused. It is made again while the gradient is on its way.
            peers.keep(tokens)
            kept = None, None, None
        ctx.experts, ctx.peers = experts, peers
        ctx.save_for_backward(weights, *kept, *order, *factors)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        experts, peers, backend = ctx.experts, ctx.peers, ctx.experts.backend
        weights, tokens, both, narrow, *others = ctx.saved_tensors
        tokens = peers.kept() if tokens is None else tokens
        arriving, order = peers.gather(grad), Order(*others[:4])
        (first, second), inputs = _products(experts, order, others[4:]), Rows(tokens, order.tokens)
        if both is None:
            both = first.forward(inputs)
        else:
            first.narrow = narrow
        upstream = Rows(arriving(), order.tokens)
        inner, for_both, for_weights = backend.weighted_glu_gradients(
            both, second.backward(upstream), experts.activation, weights, order.choices, order.ends
        )
        if experts.down.bias is not None:
            by_bias = backend.sum_rows(second.for_narrow[:, -1:], order.places.view(-1, 1), order.ends)
            for_weights += by_bias.view_as(for_weights)
        for_tokens = backend.sum_rows(first.backward(Rows(for_both)), order.places, order.ends)
        leaving = peers.scatter(for_tokens), peers.scatter(for_weights)
        if isinstance(peers, Peers) and peers.earlier is not None:
            peers.earlier.prefetch()
        second.start(Rows(inner), weights)
        for_parameters = (
            *first.parameter_gradients(Rows(for_both), inputs),
            *second.parameter_gradients(upstream, Rows(inner)),
        )
        return leaving[0](), leaving[1](), None, None, None, None, *for_parameters


def _products(experts: LocalExperts, order: Order, factors: Any) -> tuple[_Product, _Product]:
    return _Product(experts.gate_up, order, *factors[:2]), _Product(experts.down, order, *factors[2:])
