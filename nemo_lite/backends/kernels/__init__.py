"""Triton kernels for the memory-bound steps. No length is compiled in, so a new one costs nothing.

`backends/base.py` gives the shapes, and `torch_layers.py` the same maths in plain torch.
"""

from dataclasses import replace

from nemo_lite.backends.base import Backend
from nemo_lite.backends.kernels import activation, adam, experts, norm, rope, softmax


def with_kernels(backend: Backend) -> Backend:
    return replace(
        backend,
        residual_norm=norm.ResidualNorm,
        split_and_rotate=rope.split_and_rotate,
        swiglu=activation.swiglu,
        weighted_swiglu=activation.weighted_swiglu,
        sum_rows=experts.sum_rows,
        add_grouped_gradient=experts.add_grouped_gradient,
        log_sum_exp=softmax.log_sum_exp,
        logit_gradients=softmax.logit_gradients,
        adam=adam.update,
    )
