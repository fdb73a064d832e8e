"""The model that `predict` and `chat` generate with, and where it lies."""

from contextlib import suppress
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


@dataclass(frozen=True)
class Replier:
    settings: Settings
    source: ModelSource
    hardware: Hardware  # The ranks to start.
    devices: list[list[torch.device]]  # Each of a node's ranks has a list.
    own: tuple[TrainedModel, InitialWeights] | None  # It is None if transformers loads the model.

    @classmethod
    def place(
        cls, settings: Settings, source: ModelSource, hardware: Hardware, one_rank: bool = False
    ) -> "Replier":
        """Unless a layout is given, each device gets a copy of the model, or else all share one."""
        layout, devices = hardware.layout, [[device] for device in hardware.devices]
        is_split, architecture = layout.world_size > layout.dp or layout.expert_ranks > 1, None
        if is_split or settings.model.backend in ("te", "torch"):
            choose_layers(settings, source)  # It refuses these for a model on transformers' layers.
        if settings.model.backend != "transformers":
            with suppress(NoLayers):  # transformers generates with some models that we cannot even describe.
                architecture = Architecture.read(source)
        needed = devices[0] if is_split else gpus_needed(source, hardware.runtime.dtype, hardware.devices)
        if len(needed) > 1:
            console.info(f"The model does not fit on one GPU, so it is spread over {len(needed)}.")
            if one_rank:  # Only transformers spreads one rank's model.
                architecture = None
            if architecture is not None:
                layout = replace(layout, pp=len(needed), dp=layout.dp // len(needed))
            elif hardware.launched is not None:
                raise NemoLiteError(
                    f"{source.name} does not fit on one GPU. Run predict without torchrun or srun, and it "
                    "spreads the model over a node's GPUs."
                )
        if one_rank or (len(needed) > 1 and architecture is None):
            layout, devices = Layout(), [needed]
        hardware = replace(hardware, layout=layout, devices=[each[0] for each in devices])
        if architecture is None:
            return cls(settings, source, hardware, devices, None)
        architecture.check_layout(layout)
        model = TrainedModel(architecture.with_stored_names(source), None, settings.peft)
        weights = InitialWeights.find(
            source, model.architecture, model.table, False, settings.seed, cache=settings.cache_path
        )
        return cls(settings, source, hardware, devices, (model, weights))

    def load(self) -> Generator:
        """Every rank calls it."""
        from nemo_lite.parallel.groups import build_groups, group_of

        parallel, devices = self.settings.parallel, self.devices[dist.get_rank() % len(self.devices)]
        control = group_of(range(dist.get_world_size()), "gloo", parallel, "control")
        if self.own is None:
            dtype, cache = self.hardware.runtime.dtype, self.settings.cache_path
            module = load_language_model(self.source, dtype, devices, cache)
            return TransformersGenerator(module, DynamicRopes(module), control)
        from nemo_lite.engine.engine import Engine
        from nemo_lite.generation.own_layers import OwnGenerator

        backend = dist.get_default_backend_for_device(devices[0])
        groups = build_groups(self.hardware.layout, parallel, backend, control, None)
        return OwnGenerator(Engine(self.settings, *self.own, groups, devices[0], self.source))
