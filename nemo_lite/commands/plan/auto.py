"""`parallel=auto` and `model.recompute=auto` become the values that the planner chooses."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from omegaconf import DictConfig, OmegaConf

from nemo_lite.commands.plan.machine import Machine
from nemo_lite.commands.plan.ranking import AXES, Ranking
from nemo_lite.commands.plan.run import Overrides, PlannedRun, with_overrides
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import Settings
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.placement import Placement
from nemo_lite.memory.activations import NotEstimated
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


def decide(config: DictConfig, settings: Settings, machine: Machine | None = None) -> Settings:
    """Write the choices into `config`. Without a `machine` they are for the one that this runs on."""
    if not settings.is_undecided:
        return settings
    is_free = settings.model.recompute == "auto"
    overrides: Overrides = {"parallel.auto": False} | ({"model.recompute": "none"} if is_free else {})
    machine, nodes = (machine, settings.trainer.num_nodes) if machine else _this_machine(settings)
    start = with_overrides(settings, overrides | {"trainer.num_nodes": nodes})
    if machine.memory is None:  # So a cluster's config takes the same layout on a laptop.
        like_gpus = {"trainer.accelerator": "gpu", "trainer.devices": machine.devices}
        machine = Machine.assume(with_overrides(start, like_gpus), None)
    given = {axis: getattr(settings.parallel, axis) for axis in AXES}
    kept = {axis: degree for axis, degree in given.items() if degree > 1 or not settings.parallel.auto}
    try:
        # The planner starts from a layout that is sure to be valid, as a kept vpp may still lack its pp.
        run = PlannedRun.prepare(with_overrides(start, {"parallel.vpp": 1}), machine, may_resume=True)
        choices = Ranking(run, machine).choices(kept, keeps_recompute=not is_free)
        if not choices:
            raise NemoLiteError(
                "No layout fits these GPUs, so auto has nothing to choose. `nemo-lite plan` without "
                "parallel=auto and model.recompute=auto names what does fit."
            )
        overrides |= choices[0].overrides
        console.info(f"auto chose {' '.join(choices[0].words(settings)) or 'data parallelism alone'}.")
    except NotEstimated as part:
        overrides |= {"model.recompute": "full"} if is_free else {}
        every_layer = ", and recomputes every layer" * is_free
        console.info(f"Memory is not estimated for {part}, so auto keeps the layout{every_layer}.")
    for key, value in overrides.items():
        OmegaConf.update(config, key, value, force_add=True)
    return parse(config)


def _this_machine(settings: Settings) -> tuple[Machine, int]:
    """Also how many nodes the job has."""
    if Placement.from_launcher() is None or torch.cuda.is_initialized():
        return _survey(settings)
    # This process is a rank. Its driver must not start before the layout has set the limit of connections.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_survey, settings).result()


def _survey(settings: Settings) -> tuple[Machine, int]:
    hardware = Hardware.resolve(with_overrides(settings, {"parallel.vpp": 1}))
    devices, memory = hardware.devices, None
    if hardware.runtime.device_type == "cuda":
        memory = min(
            torch.cuda.get_device_properties(each).total_memory / devices.count(each) for each in devices
        )
    return Machine(hardware.runtime, len(devices), memory, []), hardware.layout.world_size // len(devices)
