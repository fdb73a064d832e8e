"""`chat`: a conversation with a model in the terminal."""

import datetime
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from nemo_lite.commands.inference.trained_model import open_trained
from nemo_lite.config.schema import Settings
from nemo_lite.data.prompts import Prompter
from nemo_lite.data.values import RowFault, at
from nemo_lite.hf.generation import Request, generate, gpus_needed, load_language_model
from nemo_lite.launch.hardware import Hardware
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


class _Printer:
    """A streamer for transformers' `generate`. It prints a reply as it grows, without the end token."""

    def __init__(self, prompter: Prompter, stop_ids: list[int]) -> None:
        self._prompter, self._stop_ids = prompter, stop_ids
        self.tokens: list[int] = []
        self._text = ""  # The part of the reply that has been printed.

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1 and int(tokens) not in self._stop_ids:  # The prompt comes first, as a matrix.
            self.tokens.append(int(tokens))
            # A character may span several tokens, and decodes as U+FFFD until its last has come.
            self._show(self._prompter.decode(self.tokens).rstrip("\ufffd"))

    def end(self) -> None:
        self._show(self._prompter.decode(self.tokens))
        print()

    def _show(self, text: str) -> None:
        print(console.printable(text[len(self._text) :]), end="", flush=True)
        self._text = text


def chat(settings: Settings, system: str | None) -> None:
    settings, source = open_trained(settings)
    hardware = Hardware.resolve(settings)
    if source.head_size is not None:
        raise NemoLiteError(f"{source.name} gives scores, not replies. Use nemo-lite predict.")
    prompter = Prompter(source, settings.data, datetime.date.today())
    with at("The conversation"):
        stop_ids = prompter.stop_ids(has_conversations=True)
    dtype, limit = hardware.runtime.dtype, settings.generate.max_new_tokens
    model = load_language_model(
        source, dtype, gpus_needed(source, dtype, hardware.devices), settings.cache_path
    )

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
        room = min(limit, prompter.context - len(prompt))
        request = Request(prompt, room, seed=(settings.seed, turn))
        printer = _Printer(prompter, stop_ids)
        try:
            if generate(model, [request], settings.generate, stop_ids, printer)[0].is_cut:
                console.warn(f"The reply was cut off at {room} tokens (generate.max_new_tokens).")
        except KeyboardInterrupt:  # It ends the reply, and the conversation goes on.
            printer.end()
        answered = [*asked, prompter.message(printer.tokens, prompt)]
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
