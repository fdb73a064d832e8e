"""`chat`: a conversation with a model in the terminal."""

import datetime
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nemo_lite.commands.inference.replier import Replier
from nemo_lite.commands.inference.trained_model import open_trained
from nemo_lite.config.schema import Settings
from nemo_lite.data.prompts import Prompter
from nemo_lite.data.values import RowFault, at
from nemo_lite.generation.completions import requests_for
from nemo_lite.generation.requests import Decoding, Generator, all_replies, before_stop
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


class _Printer:
    """It prints a reply as it grows, up to a stop string."""

    def __init__(self, prompter: Prompter, stops: list[str]) -> None:
        self._prompter, self._stops = prompter, stops
        self._whole = self._shown = ""

    def watch(self, tokens: list[int]) -> None:
        self._whole = before_stop(self._prompter.decode(tokens), self._stops)
        # A character may span several tokens, and decodes as U+FFFD until its last has come.
        text = self._whole.rstrip("\ufffd")
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        self._show(text[: len(text) - max(begun, default=0)])

    def end(self) -> str:
        self._show(self._whole)
        print()
        return self._whole

    def _show(self, text: str) -> None:
        print(console.printable(text[len(self._shown) :]), end="", flush=True)
        self._shown = max(text, self._shown, key=len)


def chat(settings: Settings, system: str | None) -> None:
    settings, source = open_trained(settings)
    hardware = Hardware.resolve(settings)
    if source.head_size is not None:
        raise NemoLiteError(f"{source.name} gives scores, not replies. Use nemo-lite predict.")
    prompter = Prompter(source, settings.data, datetime.date.today())
    with at("The conversation"):
        stop_ids = prompter.stop_ids(has_conversations=True)
    replier = Replier.place(settings, source, hardware, one_rank=True)
    decoding = Decoding(settings.generate, stop_ids, prompter.decode)

    def converse() -> None:
        _converse(replier.load(), prompter, decoding, settings.seed, system)

    run_on_ranks(converse, replier.hardware, settings.parallel.timeout)


def _converse(
    generator: Generator, prompter: Prompter, decoding: Decoding, seed: int, system: str | None
) -> None:
    opening: list[Any] = [{"role": "system", "content": system}] if system else []
    messages = opening
    for turn, line in enumerate(_lines_of_user()):
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        with at("The conversation"):
            prompt = prompter.encode(asked, {})
        if len(prompt) >= prompter.context:
            console.warn(f"This is more than the model's {prompter.context:,} tokens. /clear starts anew.")
            continue
        (request,) = requests_for(prompt, prompter, decoding.settings, (seed, turn))
        printer, is_cut = _Printer(prompter, decoding.settings.stop), False
        with suppress(KeyboardInterrupt):  # It ends the reply, and the conversation goes on.
            is_cut = all_replies(generator, [request], replace(decoding, watch=printer.watch))[0].is_cut
        answered = [*asked, prompter.message(printer.end(), prompt)]
        if is_cut:
            console.warn(
                f"The reply was cut off at {request.max_new_tokens} tokens (generate.max_new_tokens)."
            )
        try:
            prompter.encode([*answered, asked[-1]], {})
            messages = answered
        except RowFault:  # Some templates refuse a turn without an answer, such as a thought that is cut off.
            console.warn("The chat template cannot hold this reply, so the conversation goes on without it.")


def _lines_of_user() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and a history)
        console.info("/clear starts a new conversation. /exit or Ctrl-D ends the chat.")
    with suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
