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
    from nemo_lite.commands.plan.auto import decide
    from nemo_lite.commands.verify.check import Check
    from nemo_lite.commands.verify.shrink import shrunken
    from nemo_lite.launch.hardware import Hardware
    from nemo_lite.launch.ranks import run_on_ranks

    settings = decide(config, settings)
    hardware = Hardware.resolve(settings)
    with tempfile.TemporaryDirectory() as scratch:
        if shrink:
            settings = shrunken(settings, hardware.layout, Path(scratch) / "model")
        check = Check.prepare(settings, hardware, Path(scratch))
        check.prepared.report()
        report = run_on_ranks(check, hardware, settings.parallel.timeout)

    errors, allowed = report.errors, report.tolerances
    console.info(
        f"The loss is {report.loss:.8g} here, and {report.expected_loss:.8g} in transformers in fp32."
    )
    console.info(f"These are the relative differences, with the worst of {len(errors.gradients)} gradients:")
    lines = [(errors.loss, allowed.loss, "the loss"), (errors.norm, allowed.norm, "the gradient's norm")]
    lines += [(error, allowed.gradients[name], name) for name, error in report.worst[:_WORST_SHOWN]]
    for error, tolerance, name in lines:
        console.info(f"  {error:.1e}  {name} (tolerance {tolerance:.1e})")
    if (flips := report.flips).choices:
        console.info(
            f"Of {flips.choices:,} choices of experts, rounding flipped {flips.close:,} close calls, and "
            f"{flips.far:,} differ by more than that ({flips.allowed:.0%} may). The gradients are those "
            "under transformers' choices."
        )
    verdict = "matches" if report.passed else "DOES NOT match"
    console.info(f"This layout ({hardware.layout}) {verdict} transformers.")
    return report.passed
