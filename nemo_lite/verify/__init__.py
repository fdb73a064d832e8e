"""`nemo-lite verify`: one step in a recipe's layout, against plain transformers on one device."""

import copy
import tempfile
from pathlib import Path

from omegaconf import DictConfig

from nemo_lite.config.parse import parse
from nemo_lite.support import console

_WORST_SHOWN = 8


def main(config: DictConfig, shrink: bool) -> bool:
    config = copy.deepcopy(config)
    config.output_dir = "."  # for interpolations only: nothing is written there
    settings = parse(config)
    from nemo_lite.launch.hardware import Hardware
    from nemo_lite.launch.ranks import run_on_ranks
    from nemo_lite.verify.check import Check
    from nemo_lite.verify.shrink import shrunken

    hardware = Hardware.resolve(settings)
    with tempfile.TemporaryDirectory() as scratch:
        if shrink:
            settings = shrunken(settings, hardware.layout, Path(scratch) / "model")
        check = Check.prepare(settings, hardware, Path(scratch))
        check.prepared.report()
        report = run_on_ranks(check, hardware, settings.parallel.timeout)

    console.info(
        f"Loss: {report.loss:.8g} here, {report.expected_loss:.8g} in transformers ({report.loss_error:.1e})."
    )
    console.info(f"Gradient norm: relative difference {report.norm_error:.1e}.")
    console.info(
        f"Worst of {len(report.gradient_errors)} gradients, as |difference| / |gradient| over all ranks:"
    )
    for name, error in report.worst[:_WORST_SHOWN]:
        console.info(f"  {error:.1e}  {name}")
    if (flips := report.flips).choices:
        console.info(
            f"Of {flips.choices:,} choices of experts, rounding flipped {flips.close:,} close calls, and "
            f"{flips.far:,} differ by more than that ({flips.allowed:.0%} may). The gradients are those "
            "under transformers' choices."
        )
    verdict = "matches" if report.passed else "DOES NOT match"
    console.info(
        f"This layout ({hardware.layout}) {verdict} transformers, at a tolerance of {report.tolerance:g}."
    )
    return report.passed
