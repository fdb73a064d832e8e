"""`nemo-lite plan`: what a recipe would do and need, with no GPU, no weights and no Megatron."""

import copy

from omegaconf import DictConfig

from nemo_lite.config.parse import parse


def main(config: DictConfig, gpu_memory: float | None) -> None:
    """`gpu_memory` is in GiB."""
    settings = parse(config)
    from nemo_lite.commands.plan import report  # torch is imported only for a config that is sound
    from nemo_lite.commands.plan.auto import decide
    from nemo_lite.commands.plan.machine import Machine
    from nemo_lite.commands.plan.run import PlannedRun

    machine = Machine.assume(settings, gpu_memory)
    settings = decide(copy.deepcopy(config), settings, machine)
    report.show(PlannedRun.prepare(settings, machine), machine)
