"""The commands' flags and their help."""

import argparse
import math
import textwrap
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from nemo_lite.config.compose import CONF_DIR
from nemo_lite.support.errors import NemoLiteError

_COMMANDS = {
    "train": "Train a model, or with -m a sweep of them.",
    "predict": "Score each row of data.test with a classifier or a reward model.",
    "plan": "Show what a run would do and need, without running it.",
    "verify": "Check that a recipe's layout gives the loss and the gradient of one device.",
    "export": "Write a checkpoint as a Hugging Face folder.",
    "bench": "Measure throughput.",
}
_EXAMPLES = {
    "train": [
        "  # a tiny model on a bundled sample",
        "task=dpo model.path=DIR_OR_HUB_ID data.train=pairs.jsonl output_dir=runs/dpo",
        "trainer.devices=8 parallel.tp=2 parallel.cp=2 precision=fp8 ...",
        "-m task=dpo loss=sigmoid,ipo optim.lr=1e-6,5e-6",
        "--config-path runs/dpo --config-name config output_dir=runs/again",
    ],
    "predict": ["model.path=runs/cls/hf data.test=rows.csv output_dir=runs/scores"],
    "plan": ["model.path=DIR_OR_HUB_ID data.train=rows.jsonl trainer.devices=8 --gpu-memory 80"],
    "verify": ["task=dpo trainer.devices=4 parallel.tp=2 parallel.cp=2"],
    "export": ["runs/dpo/checkpoints/step-000100 models/step-100"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NemoLiteError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The top parser, and each command's."""
    parser = _Parser(prog="nemo-lite", description="Post-training for language models on Megatron-Core.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    parsers: dict[str, argparse.ArgumentParser] = {
        name: commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_epilog(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        for name, summary in _COMMANDS.items()
    }
    for name in ("train", "predict", "plan", "verify"):
        _add_recipe_arguments(parsers[name])
    parsers["train"].add_argument("-m", "--multirun", action="store_true", help="a job for each KEY=A,B,...")
    parsers["plan"].add_argument("--gpu-memory", type=_gibibytes, metavar="GIB", help="of each GPU")
    parsers["verify"].add_argument("--shrink", action="store_true", help="use a small model of the same kind")
    export = parsers["export"].add_argument
    export("checkpoint", type=Path, metavar="CHECKPOINT_OR_RUN", help="a run means its newest checkpoint")
    export("out", type=Path, metavar="OUT", help="a new or empty folder")
    export("--base-model", metavar="DIR", help="for LoRA: where the base model is now")
    return parser, parsers


def _add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    add("--config-dir", "-cd", type=Path, metavar="DIR", help="your own configs, beside the packaged ones")
    add("--config-path", "-cp", type=Path, metavar="DIR", help="a run's folder, to start from its config")
    add("--config-name", "-cn", default="config", metavar="NAME", help="the file to start from")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="print the config instead of running")
    add("--resolve", action="store_true", help="with --cfg: resolve ${...}")
    add("--package", "-p", metavar="KEY", help="with --cfg: print only this part")


def _epilog(command: str) -> str:
    lines = [f"  nemo-lite {command} {example}" for example in _EXAMPLES.get(command, [])]
    if command == "train":
        lines += ["", "groups:"]
        for group in ("experiment", "task", "loss", "precision", "peft", "logger", "callbacks"):
            choices = ", ".join(sorted(file.stem for file in CONF_DIR.glob(f"{group}/*.yaml")))
            lines.append(textwrap.fill(f"  {group}={choices}", 100, subsequent_indent="      "))
        lines += ["", "`--cfg job` prints every key with its value, and docs/config.md explains them."]
    return "\n".join(["examples:", *lines])


def _gibibytes(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB above 0")
    return value


def _version() -> str:
    try:
        return f"nemo-lite {metadata.version('nemo-lite')}"
    except metadata.PackageNotFoundError:
        return "nemo-lite, from a checkout that is not installed"
