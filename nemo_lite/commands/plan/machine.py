"""The machine that a plan is for, which need not be this one."""

import importlib.util
from dataclasses import dataclass

import torch

from nemo_lite.backends.runtime import Runtime
from nemo_lite.config.schema import Settings
from nemo_lite.memory.budget import TENSOR_SHARE
from nemo_lite.support.errors import NemoLiteError

GIB = 2**30
_H100_GIB = 79
_LEFT_FREE = 4 * GIB


@dataclass(frozen=True)
class Machine:
    runtime: Runtime
    devices: int  # of each node
    memory: float | None  # bytes of each GPU; None on the CPU
    assumptions: list[str]

    @classmethod
    def assume(cls, settings: Settings, gpu_memory: float | None) -> "Machine":
        asked = settings.trainer.devices
        devices = len(asked) if isinstance(asked, list) else asked if isinstance(asked, int) else -1
        if settings.trainer.accelerator == "cpu":
            if gpu_memory is not None:
                raise NemoLiteError("--gpu-memory has no effect with trainer.accelerator=cpu.")
            if isinstance(asked, list):
                raise NemoLiteError("trainer.devices lists GPUs, and this plan is for the CPU.")
            return cls(Runtime.resolve(settings, "cpu"), max(devices, 1), None, [])

        visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
        assumptions = []
        if not visible:
            assumptions.append("GPUs, though none is visible here (trainer.accelerator=cpu plans for a CPU)")
        if devices < 1:
            devices = max(visible, 1)
            assumptions.append(f"{devices} GPU(s) on each node (trainer.devices)")
        if gpu_memory is None:
            gpu_memory = torch.cuda.get_device_properties(0).total_memory / GIB if visible else _H100_GIB
            like = torch.cuda.get_device_name(0) if visible else "an 80 GB H100"
            assumptions.append(f"{gpu_memory:.0f} GiB on each GPU, as on {like} (--gpu-memory)")

        precision = settings.precision.name
        has_te = (
            not visible or precision == "fp8" or importlib.util.find_spec("transformer_engine") is not None
        )
        if settings.model.backend == "auto" and precision != "fp32":
            state = "is installed" if has_te else "is not installed, as here"
            assumptions.append(f"that Transformer Engine {state} (model.backend)")
        return cls(Runtime.choose(settings, "cuda", has_te), devices, gpu_memory * GIB, assumptions)

    def room(self, ranks: int) -> float:
        """For a layout that the planner chooses. On a small GPU too, NCCL needs its share."""
        assert self.memory is not None
        return min(TENSOR_SHARE * self.memory, self.memory - _LEFT_FREE * (ranks > 1))

    def holds(self, tensor_bytes: float) -> bool:
        return self.memory is None or tensor_bytes <= TENSOR_SHARE * self.memory
