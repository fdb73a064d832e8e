"""Triton kernels for the memory-bound steps. No length is compiled in, so a new one costs nothing.

`backends/base.py` gives the shapes, and `torch_layers.py` the same maths in plain torch.
"""

from dataclasses import replace

from nemo_lite.backends.base import Backend
from nemo_lite.backends.kernels import (
    activation,
    adam,
    cached_attention,
    delta_net,
    delta_step,
    draw,
    experts,
    latent_heads,
    norm,
    rope,
    softmax,
)


def with_kernels(backend: Backend) -> Backend:
    return replace(
        backend,
        residual_norm=norm.ResidualNorm,
        closing_norm=norm.ClosingNorm,
        split_and_rotate=rope.split_and_rotate,
        join_latent_heads=latent_heads.join_latent_heads,
        rotate=rope.rotate,
        glu=activation.glu,
        glu_of_parts=activation.glu_of_parts,
        convolve=delta_net.convolve,
        gated_norm=delta_net.gated_norm,
        weighted_glu=activation.weighted_glu,
        weighted_glu_gradients=activation.weighted_glu_gradients,
        sum_rows=experts.sum_rows,
        grouped_product=experts.grouped_product,
        add_grouped_gradient=experts.add_grouped_gradient,
        log_sum_exp=softmax.log_sum_exp,
        logit_gradients=softmax.logit_gradients,
        attend_cached=cached_attention.attend_cached,
        delta_step=delta_step.delta_step,
        draw=draw.draw,
        adam=adam.update,
    )
