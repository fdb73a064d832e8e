"""The commands' flags and their help."""

import argparse
import math
import re
import textwrap
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from nemo_lite.config.conf_folder import choices_of
from nemo_lite.config.other_trainers import advice_for_key
from nemo_lite.support.errors import NemoLiteError

_COMMANDS = {
    "train": "Train a model, or with -m a sweep of them.",
    "evaluate": "Give a task's metrics on data.test, with no training.",
    "predict": "Reply to each row of data.test, or score it with a classifier or a reward model.",
    "chat": "Talk to a model, an adapter or a run in the terminal.",
    "compare": "Show how some runs differ, in a table and a plot.",
    "plan": "Show what a run would do and need, without running it.",
    "verify": "Check that a recipe's layout gives the loss and the gradient of one device.",
    "export": "Write a checkpoint, or an adapter with its base, as a Hugging Face folder.",
    "bench": "Measure throughput.",
}
_EXAMPLES = {
    "train": [
        "  # a tiny model on a bundled sample",
        "task=dpo model.path=DIR_OR_HUB_ID data.train=pairs.jsonl output_dir=runs/dpo",
        "my.yaml optim.lr=1e-5",
        "trainer.devices=8 parallel.tp=2 parallel.cp=2 precision=fp8 ...",
        "-m task=dpo loss=sigmoid,ipo optim.lr=1e-6,5e-6",
        "--config-path runs/dpo --config-name config output_dir=runs/again",
    ],
    "evaluate": ["task=dpo model.path=runs/dpo/hf model.reference=runs/sft/hf data.test=pairs.jsonl"],
    "predict": [
        "model.path=runs/sft/hf data.test=chats.jsonl generate.max_new_tokens=64 output_dir=runs/replies",
        "model.path=runs/sft data.test=math.jsonl rewards=math generate.samples=8 generate.temperature=0.8",
        "model.path=runs/cls/hf data.test=rows.csv output_dir=runs/scores",
    ],
    "chat": [
        "runs/sft",
        "runs/sft --tools my_tools.add,my_tools.search",
        "DIR_OR_HUB_ID --system 'Be brief.' generate.temperature=0.7",
    ],
    "compare": ["runs/first runs/second"],
    "plan": ["model.path=DIR_OR_HUB_ID data.train=rows.jsonl trainer.devices=8 --gpu-memory 80"],
    "verify": ["task=dpo trainer.devices=4 parallel.tp=2 parallel.cp=2"],
    "export": ["runs/dpo/checkpoints/step-000100 models/step-100"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        advice = f"See {self.prog} --help."
        if flag := re.match(r"unrecognized arguments: --([\w-]+)", message):
            if flag[1] in ("config", "config_file", "config-file"):
                advice = f"Name a YAML file by its path alone, as in `{self.prog} my.yaml`."
            elif known_elsewhere := advice_for_key(flag[1]):
                advice = f"Options are written as KEY=VALUE. {known_elsewhere}"
        raise NemoLiteError(f"{message[0].upper()}{message[1:]}. {advice}")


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
    for name in ("train", "evaluate", "predict", "plan", "verify"):
        _add_config_arguments(parsers[name])
    chat = parsers["chat"].add_argument
    chat("model", metavar="MODEL_OR_RUN", help="a run's folder, a model or a LoRA adapter")
    chat("overrides", nargs="*", metavar="KEY=VALUE", help="such as generate.temperature=0.7")
    chat("--system", metavar="TEXT", help="a system message")
    chat(
        "--tools", action="append", default=[], metavar="MODULE.FUNCTION,...", help="what the model may call"
    )
    compare = parsers["compare"].add_argument
    compare("runs", type=Path, nargs="+", metavar="RUN", help="an output_dir of train, evaluate or predict")
    compare("--plot", type=Path, default=Path("compare.png"), metavar="FILE", help="default: compare.png")
    parsers["train"].add_argument("-m", "--multirun", action="store_true", help="a job for each KEY=A,B,...")
    parsers["plan"].add_argument("--gpu-memory", type=_gibibytes, metavar="GIB", help="of each GPU")
    parsers["verify"].add_argument("--shrink", action="store_true", help="use a small model of the same kind")
    export = parsers["export"].add_argument
    export(
        "checkpoint",
        type=Path,
        metavar="CHECKPOINT_OR_RUN",
        help="a run means its newest checkpoint; a LoRA folder is merged",
    )
    export("out", type=Path, metavar="OUT", help="a new or empty folder")
    export("--base-model", metavar="DIR", help="for LoRA: where the base model is now")
    export("--best", action="store_true", help="the run's best checkpoint by checkpoint.monitor")
    export("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the run's own")
    return parser, parsers


def _add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="[FILE.yaml] KEY=VALUE", help="a run in one file, and overrides")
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
        for group in ("experiment", "task", "loss", "precision", "peft", "logger", "callbacks", "rewards"):
            choices = ", ".join(choices_of(group))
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
