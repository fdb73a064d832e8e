"""The device, the layers and the precision that a run really uses."""

import importlib
import importlib.util
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from nemo_lite.batching.packing import DEFAULT_TOKENS
from nemo_lite.config.schema import OptimSettings, Settings, TrainerSettings
from nemo_lite.families.architecture import Architecture
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up
from nemo_lite.support.quiet import quiet_libraries
from nemo_lite.support.startup import without_extras

# A micro-batch's work is its tokens x the hidden size x the MLP's size. With less than this, the GPU waits
# for the host to launch kernels.
_HOST_BOUND_WORK = 8192 * 2048 * 8192
_SATURATING_WORK = 2 * _HOST_BOUND_WORK  # More work than this makes a step no faster.
MOST_TOKENS = 32768
# Under a window SDPA takes at least this many queries at once. For a sink it widens the heads by these
# columns, as a GPU's kernel takes only multiples of eight.
LEAST_QUERY_BLOCK, SINK_COLUMNS = 256, 8
_MEGATRON_MODULES = (
    *("models.gpt", "optimizer"),
    # Megatron would import these when it first checks a TransformerConfig.
    *("models.gpt.experimental_attention_variant_module_specs", "ssm.gdn_kernel_backend"),
)


@dataclass(frozen=True)
class Runtime:
    device_type: str
    backend: str  # te, torch or transformers
    precision: str  # fp32, bf16 or fp8
    scaling: str | None = None

    @classmethod
    def resolve(cls, settings: Settings, device_type: str, gpus: Sequence[int] = (0,)) -> "Runtime":
        """`gpus` are the indices of those that the run will use."""
        backend, precision = settings.model.backend, settings.precision.name
        on_gpu = device_type == "cuda"
        has_te = importlib.util.find_spec("transformer_engine") is not None
        for key, asked in {"precision=fp8": precision == "fp8", "model.backend=te": backend == "te"}.items():
            if asked and not on_gpu:
                raise NemoLiteError(f"{key} needs a CUDA GPU, and this run is on the CPU.")
            if asked and not has_te:
                raise NemoLiteError(f"{key} needs Transformer Engine: install the `cuda` extra.")
        runtime = cls.choose(settings, device_type, has_te)
        for gpu in set(gpus) if on_gpu else ():
            runtime._check_gpu(gpu)
        return runtime

    @classmethod
    def choose(cls, settings: Settings, device_type: str, has_te: bool) -> "Runtime":
        """What `auto` means on a machine, which need not be this one."""
        backend, precision = settings.model.backend, settings.precision.name
        on_gpu = device_type == "cuda"
        if backend == "te" and precision == "fp32":
            raise NemoLiteError(
                "Transformer Engine multiplies fp32 as TF32, which keeps 10 bits. "
                "For precision=fp32, leave model.backend out."
            )
        if backend == "auto":
            backend = "te" if on_gpu and has_te and precision != "fp32" else "torch"
        if precision == "auto":
            precision = "bf16" if on_gpu else "fp32"
        return cls(device_type, backend, precision, settings.precision.scaling)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    @property
    def export_dtype(self) -> Literal["float32", "bfloat16"]:
        return "float32" if self.precision == "fp32" else "bfloat16"

    @property
    def has_kernels(self) -> bool:
        """Whether our Triton kernels run. fp32 stays plain torch, as the reference."""
        return self.device_type == "cuda" and self.precision != "fp32"

    @property
    def chunk_logits(self) -> int:
        """How many logits exist at once. Without the kernels, fp32 copies of them exist too."""
        return 2**29 if self.has_kernels else 2**27 if self.device_type == "cuda" else 2**25

    def offloads(self, optim: OptimSettings) -> bool:
        """A CPU's state is on the host in any case."""
        return optim.offload and self.device_type == "cuda"

    def has_whole_linears(self, layout: Layout) -> bool:
        """`WholeLinear` takes no weight that ranks share, and in FP8 it has only current scaling."""
        return layout.tp * layout.gtp == 1 and self.scaling in (None, "current")

    def fuses_norms(self, settings: Settings, model: Architecture, layout: Layout) -> bool:
        """Whether Transformer Engine's norm and linear run as one layer, in place of `residual_norm`."""
        # An adapter must read the normed input, and a layer in NF4 is not Transformer Engine's.
        if self.backend != "te" or settings.peft.is_lora or settings.model.quantize:
            return False
        if self.precision == "fp8" and not self.has_whole_linears(layout):
            # The fused layer writes FP8 directly, which saves a cast. Its backward pass fails under GTP.
            return layout.gtp == 1
        if settings.model.recompute == "selective":
            # The fused norm is recomputed together with the MLP, which saves memory.
            return True
        tokens = settings.data.micro_batch_tokens or self.saturating_tokens(model, layout)
        # One call is quicker for the host than two, but a layer that is not split is quicker still.
        return not self.has_whole_linears(layout) and waits_for_the_host(tokens, model, layout)

    def saturating_tokens(self, model: Architecture, layout: Layout) -> int:
        """The size from which a larger micro-batch gains nothing on a GPU. It shrinks as the layers grow."""
        if layout.pp > 1:  # A pipeline idles unless it has many micro-batches.
            return DEFAULT_TOKENS["cuda"]
        # Each micro-batch reads all experts and adds to all their gradients, and GTP gathers all weights.
        if model.experts or layout.gtp > 1:
            return MOST_TOKENS * layout.tp * layout.cp
        wanted = (
            _SATURATING_WORK
            / (model.hidden_size * model.layers[0].mlp.active_width)
            * (2 if self.scaling else 1)
        )
        return (
            min(max(round_up(int(wanted), 4096), DEFAULT_TOKENS["cuda"]), MOST_TOKENS) * layout.tp * layout.cp
        )

    def _check_gpu(self, gpu: int) -> None:
        needed = {"fp32": (0, 0), "bf16": (8, 0), "fp8": (9, 0) if self.scaling == "blockwise" else (8, 9)}
        if (capability := torch.cuda.get_device_capability(gpu)) < needed[self.precision]:
            raise NemoLiteError(
                f"precision={self.precision} needs compute capability {needed[self.precision]}, "
                f"and GPU {gpu}, {torch.cuda.get_device_name(gpu)}, has {capability}."
            )


def waits_for_the_host(tokens: int, model: Architecture, layout: Layout) -> bool:
    work = tokens * model.hidden_size * model.layers[0].mlp.active_width
    return work < _HOST_BOUND_WORK * layout.tp * layout.cp


def chunk_rows(logits: int, vocabulary: int) -> int:
    """The targets in one chunk of the output layer: whole tiles of them."""
    return max(logits // vocabulary // 128, 1) * 128


def device_type_for(trainer: TrainerSettings) -> str:
    if trainer.accelerator == "cpu":
        return "cpu"
    # Packs differ in length, which fragments the default allocator. It reads this at its first use.
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if _gpu_is_present() and not hidden:
        reason = complaints[0].message if complaints else f"torch {torch.__version__} finds no CUDA device"
        raise NemoLiteError(
            f"This machine has a GPU that torch cannot use: {reason}. "
            "Mend the driver, or set trainer.accelerator=cpu."
        )
    if trainer.accelerator != "auto":
        raise NemoLiteError(f"trainer.accelerator={trainer.accelerator}, but no CUDA GPU is visible.")
    return "cpu"


def _gpu_is_present() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def import_megatron() -> None:
    """Import it quietly, and Transformer Engine first, as Megatron passes over a broken one in silence."""
    with quiet_libraries():
        if importlib.util.find_spec("transformer_engine") is not None:
            # With a system cuDNN beside torch's, Transformer Engine loads both and loses fused attention.
            nvidia = importlib.util.find_spec("nvidia")
            for folder in (nvidia and nvidia.submodule_search_locations) or []:
                if (Path(folder) / "cudnn").is_dir():
                    os.environ.setdefault("CUDNN_HOME", str(Path(folder) / "cudnn"))
            try:
                importlib.import_module("transformer_engine.pytorch")
            except Exception as error:  # a library mismatch shows up as almost any type
                raise NemoLiteError(
                    f"Transformer Engine is installed but does not load ({type(error).__name__}: {error}). "
                    "Reinstall the `cuda` extra, or uninstall transformer-engine."
                ) from None
        # We use neither Megatron's compiled functions, nor its logging to W&B, nor its Gated DeltaNet.
        with without_extras("wandb", "fla"):
            for name in _MEGATRON_MODULES:
                importlib.import_module(f"megatron.core.{name}")
