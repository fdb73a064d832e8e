"""`bench commands`: how long each command takes as a whole. docs/command-times.md gives the method."""

import argparse
import io
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nemo_lite
from nemo_lite.bench import command_inputs as inputs
from nemo_lite.support.errors import NemoLiteError

_COMMAND_LINE = "import sys; from nemo_lite.cli import main; sys.exit(main())"
_ONE_DEVICE, _SHORT_REPLIES = "trainer.devices=1", "generate.max_new_tokens=16"
_SAMPLING = {
    "grpo": ["+rewards.digits=nemo_lite.rollouts.sample_reward.digits", "data.global_batch_size=4"],
    "distill": ["data.global_batch_size=4"],
}


@dataclass(frozen=True)
class _Case:
    command: str
    count: int  # Of `unit`, at size 1.
    unit: str
    arguments: Callable[[Path, int], list[str]]  # It writes an input of some count into a folder.
    has_python_call: bool = False


def _train(task: str, folder: Path, count: int) -> list[str]:
    recipe = [f"model.path={inputs.model(folder)}", f"data.train={inputs.rows(folder, task, count)}"]
    recipe += [*_SAMPLING[task], _SHORT_REPLIES] if task in _SAMPLING else []
    recipe += [f"model.teacher={inputs.model(folder, seed=1)}"] if task == "distill" else []
    return [f"task={task}", *recipe, "trainer.max_epochs=1", _ONE_DEVICE]


def _test(folder: Path, count: int) -> list[str]:
    model, rows = inputs.model(folder), inputs.rows(folder, "sft", count)
    return [f"model.path={model}", f"data.test={rows}", _ONE_DEVICE]


def _predict(folder: Path, count: int) -> list[str]:
    return [*_test(folder, count), _SHORT_REPLIES]


def _chat(folder: Path, count: int) -> list[str]:
    draw = random.Random(count)
    (folder / "typed").write_text("".join(f"{inputs.sentence(draw)}\n" for _ in range(count)))
    return [str(inputs.model(folder)), _SHORT_REPLIES, _ONE_DEVICE]


def _plan(folder: Path, count: int) -> list[str]:
    return [*_train("sft", folder, count), "--gpu-memory=80"]


def _deep(folder: Path, count: int) -> list[str]:
    """A layer has 0.6 million weights. The few rows leave most of the time to loading and saving them."""
    model, rows = inputs.model(folder, count, width=256), inputs.rows(folder, "sft", 2)
    return [f"model.path={model}", f"data.train={rows}", "data.global_batch_size=2", _ONE_DEVICE]


def _resume(folder: Path, count: int) -> list[str]:
    recipe = _deep(folder, count)
    return [*recipe, f"resume={inputs.trained(folder, recipe)}", "trainer.max_steps=2"]


def _export(folder: Path, count: int) -> list[str]:
    return [str(inputs.trained(folder, _deep(folder, count))), "exported"]


def _compare(folder: Path, count: int) -> list[str]:
    return list(map(str, inputs.long_runs(inputs.trained(folder, [_ONE_DEVICE]), count)))


def _sweep(folder: Path, count: int) -> list[str]:
    return ["-m", *_train("sft", folder, 32), f"seed=range(0,{count})"]


CASES = {
    task: _Case("train", 4 if task in _SAMPLING else 32, "row", partial(_train, task), True)
    for task in ("sft", "dpo", "kto", "reward", "seq_cls", "grpo", "distill")
} | {
    "resume": _Case("train", 2, "layer", _resume, True),
    "sweep": _Case("train", 1, "job", _sweep),
    "evaluate": _Case("evaluate", 100, "row", _test, True),
    "predict": _Case("predict", 32, "row", _predict, True),
    "chat": _Case("chat", 2, "turn", _chat),
    "plan": _Case("plan", 200, "row", _plan),
    "verify": _Case("verify", 2, "layer", _deep),
    "export": _Case("export", 2, "layer", _export),
    "compare": _Case("compare", 2, "run", _compare),
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("bench commands", description="Time whole commands, on one device.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 100], help="multiples of the small input")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}; the cases are {', '.join(CASES)}")
    if min(arguments.sizes) < 1:
        parser.error("--sizes takes whole numbers from 1")
    with tempfile.TemporaryDirectory() as scratch:
        first = _from_python("train", [_ONE_DEVICE, "trainer.max_steps=1"], Path(scratch))
    print(f"The first call of nemo_lite.train, with its imports, took {first:.1f} s for one step.\n")
    print("| Case | Input | Command line, s | Python, s |\n|---|---|---|---|", flush=True)
    for name in arguments.cases or CASES:
        for size in arguments.sizes:
            print(_measure(name, size), flush=True)


def _measure(name: str, size: int) -> str:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder, count = Path(scratch), case.count * size
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            arguments = case.arguments(folder, count)
        typed = _from_command_line(case.command, arguments, folder)
        called = f"{_from_python(case.command, arguments, folder):.1f}" if case.has_python_call else "no call"
    return f"| `{name}` | {count:,} {case.unit}{'s' * (count > 1)} | {typed:.1f} | {called} |"


def _from_command_line(command: str, arguments: list[str], folder: Path) -> float:
    """The seconds from a new process's start to its end, with nothing in `cache_dir`."""
    typed, started = folder / "typed", time.perf_counter()
    run = subprocess.run(
        [sys.executable, "-c", _COMMAND_LINE, command, *arguments],
        cwd=folder,
        env=os.environ | {"NEMO_LITE_CACHE": str(folder / "command-cache")},
        input=typed.read_text() if typed.exists() else "",
        capture_output=True,
        text=True,
    )
    if run.returncode:
        raise NemoLiteError(f"nemo-lite {command} failed:\n{(run.stdout + run.stderr)[-2000:]}")
    return time.perf_counter() - started


def _from_python(command: str, overrides: list[str], folder: Path) -> float:
    """The seconds of a call in this process, with nothing in `cache_dir`."""
    places = [f"output_dir={folder / 'called'}", f"cache_dir={folder / 'call-cache'}"]
    started = time.perf_counter()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        getattr(nemo_lite, command)(nemo_lite.load_config([*overrides, *places]))
    return time.perf_counter() - started
