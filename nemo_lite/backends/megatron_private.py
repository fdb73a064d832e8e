"""Every use of a private name of Megatron's, and every patch that it needs, each with its reason.

The patches follow the run's device and back end, never what is installed, and they hold only while
Megatron runs: callbacks, and the caller afterwards, see the libraries as they are.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import batched
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import fp8_utils, parallel_state
from megatron.core.extensions import transformer_engine as te_extensions
from megatron.core.fusions import fused_embedding_wgrad
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.tensor_parallel import generalized_tensor_parallelism as gtp
from megatron.core.tensor_parallel import gtp_api, layers, random
from megatron.core.utils import GlobalMemoryBuffer

from nemo_lite.backends.runtime import Runtime
from nemo_lite.backends.torch_layers import add_weight_gradient
from nemo_lite.parallel.groups import ProcessGroups

Patch = tuple[Any, str, Any]


class Patches:
    def __init__(self, runtime: Runtime, groups: ProcessGroups) -> None:
        self._patches = _for_explicit_groups(groups) + _for_fused_gradients() + _for_frozen_gtp_weights()
        if runtime.backend != "te":
            self._patches += _for_gtp_without_te()
        if runtime.scaling is not None:
            self._patches += _for_fp8(groups.collection.tp)
        if runtime.device_type == "cpu":
            self._patches += _for_cpu()
        for owner, name, _ in self._patches:
            # A module that failed to import a name from Transformer Engine or Apex still mentions it.
            if not hasattr(owner, name) and not (owner in (gtp, layers) and _mentions(owner, name)):
                raise AttributeError(
                    f"{owner.__name__} has no {name} to patch: is megatron-core 0.21.0 installed?"
                )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for owner, name, replacement in self._patches:
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                else:
                    undo.callback(delattr, owner, name)
                setattr(owner, name, replacement)
            yield


def _mentions(module: Any, name: str) -> bool:
    return name in inspect.getsource(module)


def reset_gtp() -> None:
    """GTP's buffers and prefetch chains are global, so they may still be an earlier run's."""
    gtp._destroy_gtp_state()


def choose_gtp_reduction(parameters: Iterable[Any]) -> None:
    """GTP finishes a weight's reduce-scatter in the previous weight's, and a frozen weight has none."""
    is_all_trained = all(each.requires_grad for each in parameters if gtp_api.is_gtp_param(each))
    gtp.update_gtp_config(async_reduction=is_all_trained)


def release_model(wrapped: Any) -> None:
    """DDP's hooks close a cycle inside autograd, where Python's collector cannot free the weights."""
    wrapped.grad_accs.clear()
    ours = {id(parameter) for parameter in wrapped.parameters()}
    for parameter in wrapped.parameters():
        vars(parameter).pop("_grad_accum_node", None)
    gtp._GTP_PARAMS[:] = [parameter for parameter in gtp._GTP_PARAMS if id(parameter) not in ours]


def view_of(module: torch.nn.Module, **changes: Any) -> Any:
    """A module with some other attributes or children. It shares all else with this one, its hooks too."""
    view = copy.copy(module)
    view._modules = dict(module._modules)
    for name, value in changes.items():
        setattr(view, name, value)
    return view


class InterleavedCommunicator(P2PCommunicator):
    """It is given the shape of each micro-batch's hidden states, so the stages need not tell each other.

    With few micro-batches, one stage's exchange meets two of its neighbour's. If shapes went first, each
    stage would wait for the other.
    """

    def __init__(self, pp: Any, config: Any, shapes: list[tuple[int, int, int]]) -> None:
        super().__init__(pp, config)

        def in_order(is_end: bool) -> Iterator[tuple[int, int, int]]:
            """PP micro-batches take each chunk in turn. One chunk at either end receives nothing."""
            chunks = config.virtual_pipeline_model_parallel_size - is_end
            return (shape for group in batched(shapes, pp.size()) for shape in group * chunks)

        self._forward, self._backward = in_order(pp.rank() == 0), in_order(pp.rank() == pp.size() - 1)

    def _communicate_shapes(
        self, _next: Any, _previous: Any, forward: bool, backward: bool
    ) -> tuple[Any, Any]:
        return next(self._forward) if forward else None, next(self._backward) if backward else None


def _for_explicit_groups(groups: ProcessGroups) -> list[Patch]:
    tp = groups.collection.tp
    tracker = random.CudaRNGStatesTracker(is_inference_rng_tracker=True)
    tracker.fork = lambda *_, **__: nullcontext()
    return [
        # SP linears use a scratch buffer that only initialize_model_parallel makes.
        (parallel_state, "_GLOBAL_MEMORY_BUFFER", GlobalMemoryBuffer()),
        # Dropout is off and weights are loaded, so no layer draws a random number.
        (random, "_CUDA_RNG_STATE_TRACKER", tracker),
        (random, "_CUDA_RNG_STATE_TRACKER_INITIALIZED", True),
        # The row-parallel layer does not pass its group on to the function for frozen weights.
        (layers, "get_tensor_model_parallel_group_if_none", lambda group, *_, **__: group or tp),
    ]


def _for_fused_gradients() -> list[Patch]:
    def add_rows(tokens: torch.Tensor, grad: torch.Tensor, main_grad: torch.Tensor) -> None:
        main_grad.index_add_(0, tokens.flatten(), grad.flatten(0, -2).float())

    def add_product(inputs: torch.Tensor, grad: torch.Tensor, main_grad: torch.Tensor) -> None:
        add_weight_gradient(main_grad, grad, inputs)

    return [
        # Megatron's linear layers need Apex to add straight into the fp32 gradient, which torch can do too.
        (layers, "_grad_accum_fusion_available", True),
        (layers, "fused_weight_gradient_mlp_cuda", SimpleNamespace(wgrad_gemm_accum_fp32=add_product)),
        # Megatron's kernel compiles again for a new length, and makes a dense gradient for a long pack.
        (fused_embedding_wgrad, "can_accumulate_embedding_wgrad", lambda *_: True),
        (fused_embedding_wgrad, "accumulate_embedding_wgrad", add_rows),
    ]


def _for_frozen_gtp_weights() -> list[Patch]:
    """Megatron saves a gathered frozen weight for the backward pass, but a later layer reuses its buffer."""
    original = layers.linear_with_frozen_weight

    def linear(inputs: torch.Tensor, weight: Any, **options: Any) -> torch.Tensor:
        if not gtp_api.is_gtp_param(weight):
            return original(inputs, weight, **options)
        # The weight is the only tensor that this layer saves. It is dropped, and gathered again when needed.
        with torch.autograd.graph.saved_tensors_hooks(
            _nothing, lambda _: weight.all_gather_and_prefetch_bwd()
        ):
            return original(inputs, weight, **options)

    return [(layers, "linear_with_frozen_weight", linear)]


def _for_fp8(tp: Any) -> list[Patch]:
    make, made = fp8_utils.get_fp8_recipe, list[Any]()

    def get(config: Any) -> Any:
        if not made:
            made.append(make(config))
        return made[0]

    amax = SimpleNamespace(
        model_parallel_is_initialized=lambda: True, get_amax_reduction_group=lambda **_: tp
    )
    return [
        # Megatron would validate a new recipe for every layer, and in FP8 the host barely keeps ahead of the
        # GPU.
        (fp8_utils, "get_fp8_recipe", get),
        # FP8 would reduce its maxima over the world, where pipeline stages never meet.
        (fp8_utils, "parallel_state", amax),
    ]


def _for_gtp_without_te() -> list[Patch]:
    """Megatron's GTP borrows these few helpers from Transformer Engine."""

    def gather(shard: Any, group: Any, async_op: bool = False, output_tensor: Any = None, **_: Any) -> Any:
        return output_tensor, dist.all_gather_into_tensor(output_tensor, shard.data, group, async_op)

    def reduce_scatter(full: Any, group: Any, async_op: bool = False, output: Any = None) -> Any:
        if output is None:
            output = full.new_empty(len(full) // group.size(), *full.shape[1:])
        return output, dist.reduce_scatter_tensor(output, full.contiguous(), group=group, async_op=async_op)

    return [
        (gtp_api, "HAVE_GTP", True),
        (gtp, "gather_along_first_dim", gather),
        (gtp, "reduce_scatter_along_first_dim", reduce_scatter),
        (gtp, "get_dummy_wgrad", _nothing),
        (gtp, "in_activation_recompute_phase", lambda: False),
        (gtp, "QuantizedTensor", _Idle),
        (gtp, "nvtx_range_push", _nothing),
        (gtp, "nvtx_range_pop", _nothing),
        (te_extensions, "te_general_gemm", None),
    ]


def _for_cpu() -> list[Patch]:
    return [
        # Buffers, schedules and SP mappings allocate on "the current device" or on "cuda".
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch, "zeros", _off_cuda(torch.zeros)),
        (torch, "tensor", _off_cuda(torch.tensor)),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        # DDP and GTP order their work by streams and events; on a CPU it is in order already.
        (torch.cuda, "Stream", _Idle),
        (torch.cuda, "Event", _Idle),
        (torch.cuda, "current_stream", _Idle),
        (torch.cuda, "stream", nullcontext),
        (torch.cuda, "synchronize", _nothing),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        # Recomputation saves and restores the CUDA generator.
        (random, "_get_cuda_rng_state", _nothing),
        (random, "_set_cuda_rng_state", _nothing),
        # A GPU adds up a token's gradients in fp32. A CPU would do so in bf16, where a long sum stalls.
        (torch.nn.functional, "embedding", _summing_in_fp32(torch.nn.functional.embedding)),
    ]


def _summing_in_fp32(look_up: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def embed(tokens: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if weight.dtype != torch.bfloat16 or not weight.requires_grad:
            return look_up(tokens, weight, *args, **kwargs)
        distinct, places = tokens.unique(return_inverse=True)
        return look_up(places, look_up(distinct, weight, *args, **kwargs).float()).bfloat16()

    return embed


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _off_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


class _Idle:
    """A stream or an event with nothing to wait for."""

    __init__ = record = wait = wait_event = wait_stream = synchronize = _nothing

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0
