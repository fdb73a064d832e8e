"""While the model generates, its linear layers skip what only training or several ranks need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.backends.torch_decoding import linear
from nemo_lite.model.linear import WholeLinear
from nemo_lite.model.lora import Adapter
from nemo_lite.parallel.layout import Layout


@contextmanager
def direct_linears(gpt: Any, backend: Backend, layout: Layout) -> Iterator[None]:
    """With few tokens, Megatron's and Transformer Engine's layers take longer to call than to compute."""
    kinds: Any = WholeLinear, backend.column_linear, backend.row_linear
    with ExitStack() as undo:
        for module in gpt.decoder.modules():
            if isinstance(module, Adapter):  # An adapter's B cannot change meanwhile.
                module.held = module.spread_b().data
                undo.callback(setattr, module, "held", None)
            if layout.tp * layout.gtp == 1 and isinstance(module, kinds):
                undo.callback(_restore, module, vars(module).get("forward"))
                direct = partial(_product, module)
                module.forward = partial(module.adapter, direct) if hasattr(module, "adapter") else direct
        yield


def _restore(module: Any, own_forward: Any) -> None:
    """A bound method that stayed on the module would be a cycle, and keep its weight in memory."""
    del module.forward
    if own_forward is not None:
        module.forward = own_forward


def _product(module: Any, inputs: Tensor) -> tuple[Tensor, None]:
    has_bias = module.bias is not None and module.bias.numel()  # Transformer Engine keeps an empty one.
    return linear(inputs, module.weight, module.bias if has_bias else None), None
