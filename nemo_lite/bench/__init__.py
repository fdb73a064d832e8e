"""`tools/bench.py`: the speed benchmark. docs/performance.md gives the method."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from nemo_lite.support.errors import NemoLiteError

_BASELINES = Path(__file__).parents[2] / "tools" / "baselines"


def main(argv: list[str]) -> None:
    if argv[:1] == ["all-reduce"]:
        from nemo_lite.bench import all_reduce

        return all_reduce.main(argv[1:])
    if argv[:1] == ["generate"]:
        from nemo_lite.bench import generation

        return generation.main(argv[1:])
    from nemo_lite.bench.cases import CASES

    parser = argparse.ArgumentParser(
        "bench",
        description="Train on one GPU and print tokens/s. The other modes are `generate` and `all-reduce`.",
    )
    parser.add_argument(
        "words", nargs="*", metavar="CASE|KEY=VALUE", help=f"all, or some of: {', '.join(CASES)}"
    )
    parser.add_argument(
        "--baselines", nargs="?", const="mcore", choices=["mcore", "all"], help="all adds TRL"
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="list one more step's kernels; it slows the cases after the first",
    )
    arguments = parser.parse_args(argv)
    overrides = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word] or ["sft", "sft-fp8", "dpo"]
    if unknown := set(names) - {"all", *CASES}:
        parser.error(f"there is no case {unknown.pop()}; the cases are {', '.join(CASES)}")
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


def _run_baseline(command: str) -> None:
    script, *arguments = command.split()
    environment = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"} | os.environ
    run = subprocess.run(
        [sys.executable, _BASELINES / script, *arguments], env=environment, capture_output=True, text=True
    )
    if run.returncode:
        raise NemoLiteError(f"The baseline {command} failed:\n{run.stderr[-2000:]}")
    print(*(line for line in run.stdout.splitlines() if line.startswith("RESULT")), flush=True)
