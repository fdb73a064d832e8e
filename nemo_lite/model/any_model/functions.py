"""Our kernels in place of two of transformers' functions, while one of the model's layers runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from nemo_lite.backends import torch_layers
from nemo_lite.backends.base import Backend, Rows

_ROTARY = "apply_rotary_pos_emb"


def with_our_functions(model: Any, backend: Backend, device: torch.device) -> Callable[[Any], Any]:
    """A decorator for a layer's `forward`."""
    codes = {sys.modules.get(type(module).__module__) for module in model.modules()}
    replacements: list[tuple[Any, str, Any]] = [
        (code, _ROTARY, _Rotary(getattr(code, _ROTARY), backend, device))
        for code in codes
        if hasattr(code, _ROTARY)
    ]
    replacements.append((moe, "_grouped_mm", partial(_grouped_mm, moe._grouped_mm, backend, device)))

    @contextmanager
    def replaced() -> Iterator[None]:
        with ExitStack() as undo:
            for code, name, ours in replacements:
                undo.callback(setattr, code, name, getattr(code, name))
                setattr(code, name, ours)
            yield

    return replaced()


class _Rotary:
    """Families differ under the one name, so a call is taken over only if it is seen to compute the same."""

    def __init__(self, own: Any, backend: Backend, device: torch.device) -> None:
        self._own, self._backend, self._device = own, backend, device
        self._is_plain: dict[tuple[int, int], bool] = {}  # By the sizes of a head and of its cosines.

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if options or len(inputs) != 4 or not self._suits(*inputs):
            return self._own(*inputs, **options)
        return _turned(self._backend, *inputs)

    def _suits(self, query: Any, key: Any, cos: Any, sin: Any) -> bool:
        ranks = [getattr(each, "ndim", 0) for each in (query, key, cos, sin)]
        if ranks != [4, 4, 3, 3] or query.device != self._device or cos.requires_grad:
            return False
        rows, _, tokens, size = query.shape
        if rows != 1 or tokens == 1 or key.shape[2:] != (tokens, size) or cos.shape[:2] != (1, tokens):
            return False
        if (sizes := (size, cos.shape[2])) not in self._is_plain:
            has_equal_halves = all(torch.equal(*each.chunk(2, 2)) for each in (cos, sin))
            self._is_plain[sizes] = has_equal_halves and self._agrees(*sizes)
        return self._is_plain[sizes]

    def _agrees(self, size: int, turning: int) -> bool:
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        angles = draw(1, 3, turning // 2).repeat(1, 1, 2)
        inputs = draw(1, 4, 3, size), draw(1, 2, 3, size), angles.cos(), angles.sin()
        try:
            torch.testing.assert_close(_turned(torch_layers, *inputs), self._own(*inputs))
        except Exception:  # It may not even take these shapes.
            return False
        return True


def _turned(backend: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The heads are [1, heads, tokens, d], and each angle stands twice."""
    cos, sin = (each[0, :, : each.shape[2] // 2].contiguous() for each in (cos, sin))
    turned = (backend.rotate(each.squeeze(0).transpose(0, 1), cos, sin) for each in (query, key))
    return tuple(each.transpose(0, 1)[None] for each in turned)


def _grouped_mm(
    own: Any, backend: Backend, device: torch.device, rows: Tensor, weight: Tensor, offs: Tensor
) -> Any:
    """torch's grouped product is a loop on the host, except on Hopper and data-centre Blackwell."""
    if rows.device != device or not (weight.is_contiguous() or weight.mT.is_contiguous()):
        return own(rows, weight, offs)
    return _GroupedProduct.apply(rows.to(weight.dtype).contiguous(), weight, offs, backend)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, matrices, ends)
        return backend.grouped_product(Rows(rows), matrices, ends, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrices, ends), grads, total = ctx.saved_tensors, Rows(grad.contiguous()), None
        if rows is not None:
            total = torch.zeros_like(matrices, dtype=torch.float32)
            sides = (total, Rows(rows), grads) if total.is_contiguous() else (total.mT, grads, Rows(rows))
            ctx.backend.add_grouped_gradient(*sides, ends)
        return ctx.backend.grouped_product(grads, matrices.mT, ends, None), total, None, None
