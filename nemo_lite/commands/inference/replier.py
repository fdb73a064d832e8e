"""The model that `predict` and `chat` generate with, and where it lies."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from nemo_lite.config.schema import Settings
from nemo_lite.families.architecture import Architecture, NoLayers
from nemo_lite.families.trained import TrainedModel
from nemo_lite.generation.on_transformers import TransformersGenerator
from nemo_lite.generation.requests import Generator
from nemo_lite.hf.any_model.choice import choose_layers
from nemo_lite.hf.any_model.ropes import DynamicRopes
from nemo_lite.hf.language_model import gpus_needed, load_language_model
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.launch.hardware import Hardware
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.starting_point import check_layout, describe_frozen


@dataclass(frozen=True)
class Replier:
    settings: Settings
    source: ModelSource
    hardware: Hardware  # The ranks to start.
    devices: list[list[torch.device]]  # Each of a node's ranks has a list.
    own: tuple[TrainedModel, InitialWeights] | None  # It is None if transformers loads the model.

    @classmethod
    def place(
        cls, settings: Settings, source: ModelSource, hardware: Hardware, one_copy: bool = False
    ) -> "Replier":
        """Unless a layout is given, each device gets a copy of the model, or else all share one."""
        layout, devices = hardware.layout, [[device] for device in hardware.devices]
        is_split, architecture = layout.world_size > layout.dp or layout.expert_ranks > 1, None
        if is_split or settings.model.backend in ("te", "torch"):
            choose_layers(settings, source)  # It refuses these for a model on transformers' layers.
        if settings.model.backend != "transformers":
            with suppress(NoLayers):  # transformers generates with some models that we cannot even describe.
                architecture = Architecture.read(source)
        dtype = hardware.runtime.dtype
        needed = devices[0] if is_split else gpus_needed(source, dtype, hardware.devices)
        if len(needed) > 1:
            console.info(f"The model does not fit on one GPU, so it is spread over {len(needed)}.")
            if architecture is not None:
                layout = replace(layout, pp=len(needed), dp=layout.dp // len(needed))
            elif hardware.launched is not None or source.rounds_to_nf4:
                raise NemoLiteError(
                    f"{source.name} does not fit on one GPU. transformers spreads it over a node's GPUs, but "
                    "not under torchrun or srun, and not with model.quantize."
                )
            else:
                layout, devices = Layout(), [needed]
        if one_copy and not settings.parallel.groups:  # Only the experts may need ranks of DP.
            ranks = layout.tp * layout.cp * layout.gtp
            layout = replace(layout, dp=math.lcm(ranks, layout.expert_ranks) // ranks)
            devices = devices[: layout.world_size]
        hardware = replace(hardware, layout=layout, devices=[each[0] for each in devices])
        if source.rounds_to_nf4:  # The layers then hold NF4, as in QLoRA.
            quantized = settings.model.model_copy(update={"quantize": "nf4"})
            settings, architecture = describe_frozen(settings.model_copy(update={"model": quantized}), source)
            source = replace(source, rounds_to_nf4=False)
        if architecture is None:
            return cls(settings, source, hardware, devices, None)
        check_layout(architecture, settings, layout)
        model = TrainedModel(
            architecture.with_stored_names(source), None, settings.peft, tuple(settings.model.freeze)
        )
        lora = settings.peft if settings.peft.is_lora else None
        weights = InitialWeights.find(
            source, model.architecture, model.table, False, settings.seed, lora, settings.cache_path
        )
        return cls(settings, source, hardware, devices, (model, weights))

    # The ranks call these.

    def device(self) -> torch.device:
        return self._own_devices()[0]

    def control(self) -> dist.ProcessGroup:
        from nemo_lite.parallel.groups import group_of

        return group_of(range(dist.get_world_size()), "gloo", self.settings.parallel, "control")

    @contextmanager
    def loaded(self) -> Iterator[Generator]:
        if self.own is None:
            dtype, cache = self.hardware.runtime.dtype, self.settings.cache_path
            module = load_language_model(self.source, dtype, self._own_devices(), cache)
            yield TransformersGenerator(module, DynamicRopes(module), self.control())
            return
        from nemo_lite.engine.engine import Engine
        from nemo_lite.generation.live import live_generator
        from nemo_lite.parallel.groups import build_groups

        backend = dist.get_default_backend_for_device(self.device())
        groups = build_groups(self.hardware.layout, self.settings.parallel, backend, self.control(), None)
        with live_generator(
            Engine(self.settings, *self.own, groups, self.device(), self.source)
        ) as generator:
            yield generator

    def _own_devices(self) -> list[torch.device]:
        return self.devices[dist.get_rank() % len(self.devices)]
