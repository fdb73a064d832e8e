"""`tools/bench.py`: the speed benchmark. docs/performance.md gives the method."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from nemo_lite.support.errors import NemoLiteError

_BASELINES = Path(__file__).parents[2] / "tools" / "baselines"
_MODES = {  # What each does, and its default cases.
    "": (
        "Train on one GPU and print tokens/s. The other modes are generate, online, rank, all-reduce and "
        "commands.",
        ["sft", "sft-fp8", "dpo"],
    ),
    "generate": ("Generate with the cases' models on one GPU, and print tokens/s.", ["qwen3"]),
    "online": (
        "Run GRPO, or for a case with a teacher distillation, and print generated tokens/s.",
        ["qwen3"],
    ),
}


def main(argv: list[str]) -> None:
    if argv[:1] in (["all-reduce"], ["rank"], ["commands"]):  # These read their own arguments.
        return importlib.import_module(f"nemo_lite.bench.{argv[0].replace('-', '_')}").main(argv[1:])
    from nemo_lite.bench.cases import CASES

    mode, argv = (argv[0], argv[1:]) if argv[:1] in (["generate"], ["online"]) else ("", argv)
    parser = _parser(mode, list(CASES))
    arguments = parser.parse_intermixed_args(argv)
    overrides = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word] or _MODES[mode][1]
    if unknown := set(names) - {"all", *CASES}:
        parser.error(f"there is no case {unknown.pop()}; the cases are {', '.join(CASES)}")
    if mode:
        return _generate(
            mode, {name: CASES[name] for name in (CASES if "all" in names else names)}, overrides, arguments
        )
    if arguments.baselines and not _BASELINES.is_dir():
        raise NemoLiteError("The baselines are in a checkout's tools/baselines: run tools/bench.py there.")
    wanted = set(names)
    if "dpo-cached" in wanted:
        wanted.add("dpo")
    cases = {name: case for name, case in CASES.items() if name in wanted or "all" in wanted}

    # First, while this process holds no GPU memory.
    for baseline in dict.fromkeys(baseline for case in cases.values() for baseline in case.baselines):
        if arguments.baselines == "all" or (arguments.baselines and "mcore" in baseline):
            _run_baseline(baseline)
    from nemo_lite.bench.measure import measure

    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cases.items():
            recipe = [*case.write(Path(scratch) / name), f"cache_dir={scratch}/cache", *overrides]
            measure(f"nemo_lite {name}", recipe, arguments.profile)


def _parser(mode: str, cases: list[str]) -> argparse.ArgumentParser:
    from nemo_lite.bench.workload import GENERATION

    parser = argparse.ArgumentParser(f"bench {mode}".strip(), description=_MODES[mode][0])
    parser.add_argument(
        "words", nargs="*", metavar="CASE|KEY=VALUE", help=f"all, or some of: {', '.join(cases)}"
    )
    if mode:
        parser.add_argument(
            "--calls", type=int, choices=[1, 2, 3], default=3, help="timed after one to warm up"
        )
    else:
        parser.add_argument(
            "--baselines", nargs="?", const="mcore", choices=["mcore", "all"], help="all adds TRL"
        )
    if mode == "generate":
        parser.add_argument(
            "--work", nargs="+", choices=GENERATION, default=["rollouts", "uniform", "single"]
        )
    if mode != "online":
        parser.add_argument(
            "--profile", action="store_true", help="list the kernels; it slows the cases after the first"
        )
    return parser


def _generate(mode: str, cases: dict[str, Any], overrides: list[str], arguments: argparse.Namespace) -> None:
    from nemo_lite.bench import generation, measure, online

    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            clock: Any
            if mode == "online":
                recipe = online.recipe(case, Path(scratch) / name)
                clock = online.Clock(f"nemo_lite online {name}", arguments.calls)
            else:
                recipe = case.write(Path(scratch) / name)
                clock = generation.Clock(name, arguments.work, arguments.calls, arguments.profile)
            measure.run_until_measured([*recipe, f"cache_dir={scratch}/cache", *overrides], clock)


def _run_baseline(command: str) -> None:
    script, *arguments = command.split()
    environment = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"} | os.environ
    run = subprocess.run(
        [sys.executable, _BASELINES / script, *arguments], env=environment, capture_output=True, text=True
    )
    if run.returncode:
        raise NemoLiteError(f"The baseline {command} failed:\n{run.stderr[-2000:]}")
    print(*(line for line in run.stdout.splitlines() if line.startswith("RESULT")), flush=True)
