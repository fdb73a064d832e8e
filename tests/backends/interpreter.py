"""Run the GPU's Triton kernels on the CPU."""

from contextlib import ExitStack, contextmanager
from functools import partial

import lightning
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, _patch_lang
from triton.tools import ragged_tma

from nemo_lite.backends.runtime import import_megatron

import_megatron()
from nemo_lite.backends import (  # noqa: E402
    choose,
    kernels,
    long_spans,
    torch_attention,
    torch_delta_net,  # noqa: F401
    torch_layers,
)
from nemo_lite.backends.kernels import attention, divergence  # noqa: E402

CALLED_BY_KERNELS = [
    (kernels.adam, "_store_moment"),
    (kernels.softmax, "capped"),
    (divergence, "capped"),
    (divergence, "_mixture"),
    (kernels.delta_net, "_tile"),
    (kernels.draw, "_mix"),
    (kernels.experts, "_add_product"),
    (kernels.experts, "_read_rows"),
    (kernels.experts, "load_ragged"),
    (kernels.latent_heads, "_move"),
    *((kernels.rope, name) for name in ("_turn", "read", "write_copies", "sum_copies")),
    *((attention, name) for name in ("_my_tile", "_rows", "_keys_seen", "load_ragged")),
    *((attention, name) for name in ("_heads", "_places", "_extra_places")),
    (ragged_tma, "to_ragged_indices"),
]


def every_kernel():
    for module in (
        kernels.activation,
        kernels.adam,
        attention,
        kernels.cached_attention,
        kernels.delta_net,
        kernels.delta_step,
        divergence,
        kernels.draw,
        kernels.experts,
        kernels.latent_heads,
        kernels.norm,
        kernels.rope,
        kernels.softmax,
    ):
        yield from ((module, name) for name, f in vars(module).items() if isinstance(f, triton.JITFunction))


def cast_as_a_gpu_does(builder, source, kind, cast=InterpreterBuilder.cast_impl):
    """The interpreter cuts fp32 off to get bf16, and a GPU rounds it."""
    if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
        source = TensorHandle(torch.tensor(source.data).bfloat16().float().numpy(), tl.float32)
    return cast(builder, source, kind)


def dot_alike_on_every_cpu(builder, left, right, total, *precision):
    """The interpreter multiplies with NumPy's BLAS, which adds in an order that depends on the CPU.

    Over 512 terms, that order can cost more precision than the whole kernel under test does. So this
    adds in float64 and rounds once.
    """
    result = left.data.astype("float64") @ right.data.astype("float64") + total.data
    return TensorHandle(result.astype(total.data.dtype), total.dtype.scalar)


def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 makes an index from an array of one value with `int`, which NumPy no longer allows."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _in_float64(run, *arguments):
    """torch's CPU kernel follows the same rules as cuDNN's. Like the dot above, it rounds only once."""
    *tensors, is_causal, scale = arguments
    return [each.float() for each in run(*(each.double() for each in tensors), 0.0, is_causal, scale=scale)]


@contextmanager
def interpreted():
    # The interpreter rewrites these and does not put all of it back, which would break the compiler.
    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    aten = torch.ops.aten
    originals = [dict(vars(owner)) for owner in owners]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        card = {"max_shared_mem": 227 * 1024, "multiprocessor_count": 1, "capability": 90}
        patch.setattr(kernels.tiles, "_card", lambda: card)
        patch.setattr(kernels.activation, "_MOST_PROGRAMS", 2)
        patch.setattr(
            long_spans, "_forward", partial(_in_float64, aten._scaled_dot_product_flash_attention_for_cpu)
        )
        patch.setattr(
            long_spans,
            "_backward",
            partial(_in_float64, aten._scaled_dot_product_flash_attention_for_cpu_backward),
        )
        patch.setitem(attention.TILES, 16, attention.TILES[64])
        patch.setattr(InterpreterBuilder, "cast_impl", cast_as_a_gpu_does)
        patch.setattr(InterpreterBuilder, "create_dot", dot_alike_on_every_cpu)
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        _patch_lang(tl.sum.fn)
        for owner, name in every_kernel():
            patch.setattr(owner, name, InterpretedFunction(getattr(owner, name).fn))
        # As plain functions these are much faster.
        for owner, name in [
            *CALLED_BY_KERNELS,
            *((tl, name) for name in ("max", "min", "sum", "sigmoid", "zeros", "cumsum")),
        ]:
            patch.setattr(owner, name, InterpretedFunction(getattr(owner, name).fn).rewrite())
        try:
            yield patch
        finally:
            for owner, original in zip(owners, originals, strict=True):
                for name, value in dict(vars(owner)).items():
                    if name not in original:
                        delattr(owner, name)
                    elif value is not original[name]:
                        setattr(owner, name, original[name])


class WithKernels(lightning.Callback):
    """On every rank, the torch back end gets the kernels that the Transformer Engine one has."""

    def setup(self, trainer, module, stage):
        self.stack = ExitStack()
        patch = self.stack.enter_context(interpreted())
        patch.setattr(torch_attention.PlainAttention, "forward", attention.TritonAttention.forward)
        patch.setattr(
            choose, "torch_backend", lambda *args: kernels.with_kernels(torch_layers.torch_backend(*args))
        )
        vars(module).pop("engine", None)  # It may have been built before this hook.
        module.build()

    def on_fit_start(self, trainer, module):
        assert module.engine.backend.adam is kernels.adam.update

    def on_train_end(self, trainer, module):
        assert not module.has_diverged()  # The export would run this pass after the interpreter has gone.

    def teardown(self, *_, **__):
        self.stack.close()

    on_exception = teardown
