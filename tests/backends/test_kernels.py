"""The Triton kernels against the plain torch functions: on a GPU, and in Triton's interpreter on a CPU."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from nemo_lite.backends.runtime import import_megatron

import_megatron()
from nemo_lite.backends import torch_layers  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    if request.param == "cpu":
        # Triton's own library functions were defined for the compiler; the interpreter needs them again.
        import triton.language as tl
        from triton.runtime.interpreter import InterpretedFunction

        monkeypatch.setenv("TRITON_INTERPRET", "1")
        for name in ("max", "sum", "sigmoid"):
            monkeypatch.setattr(tl, name, InterpretedFunction(getattr(tl, name).fn))
    spec = importlib.util.find_spec("nemo_lite.backends.kernels")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.manual_seed(0)
    with torch.device(request.param):
        yield module


def assert_same_values_and_gradient(ours, plain, first, *others):
    results = []
    for function in (ours, plain):
        leaf = first.clone().requires_grad_()
        outputs = function(leaf, *others)
        flat = torch.cat(
            [output.flatten() for output in (outputs if isinstance(outputs, tuple) else [outputs])]
        )
        (flat * torch.arange(len(flat)).sin()).sum().backward()
        results.append((flat, leaf.grad))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("groups", "per_group", "size"), [(2, 4, 16), (3, 3, 24), (1, 1, 8)])
@pytest.mark.parametrize("shared", [False, True])
def test_split_and_rotate(kernels, groups, per_group, size, shared):
    # A prompt of two tokens, then answers of two and one.
    attending = SimpleNamespace(
        key_index=torch.tensor([0, 1, 2, 3, 0, 1, 4]),
        key_places=torch.tensor([[0, 1, 2, 3, 6], [4, 5, -1, -1, -1]]) if shared else None,
    )
    angles, qkv = torch.randn(5, size // 2), torch.randn(5, groups, per_group + 2, size)
    assert_same_values_and_gradient(
        kernels.split_and_rotate, torch_layers.split_and_rotate, qkv, angles.cos(), angles.sin(), attending
    )


def test_swiglu_hands_the_quantizer_the_largest_magnitude(kernels):
    def normalize(values, largest):
        return values / largest

    both = torch.randn(3, 1, 2200, requires_grad=True)
    result = kernels.swiglu(both, normalize, normalize)
    result.backward(torch.randn_like(result))
    assert result.abs().max() == both.grad.abs().max() == 1


@pytest.mark.parametrize("width", [24, 1100])
def test_swiglu(kernels, width):
    assert_same_values_and_gradient(kernels.swiglu, torch_layers.swiglu, torch.randn(3, 1, 2 * width))


@pytest.mark.parametrize(("width", "real"), [(112, 101), (9008, 9000), (16, 0)])
def test_softmax_leaves_out_the_padding_columns(kernels, width, real):
    logits = 5 * torch.randn(4, width)
    expected = logits[:, :real].double().logsumexp(-1).float()
    torch.testing.assert_close(kernels.log_sum_exp(logits, real), expected)
    # The second and third targets are another TP rank's.
    per_target = expected.clamp(min=0) + 1, torch.tensor([3, -7, width + 5, 0]), torch.randn(4)
    torch.testing.assert_close(
        kernels.logit_gradients(logits.clone(), real, *per_target),
        torch_layers.logit_gradients(logits.clone(), real, *per_target),
    )
