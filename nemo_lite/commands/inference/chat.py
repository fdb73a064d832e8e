"""`chat`: a conversation with a model in the terminal."""

import datetime
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

from nemo_lite.commands.inference.kept_cache import keeping_cache
from nemo_lite.commands.inference.remote import remote_generator
from nemo_lite.commands.inference.replier import Replier
from nemo_lite.config.schema import Settings
from nemo_lite.data.prompts import Prompter
from nemo_lite.data.rows.conversations import Message
from nemo_lite.data.values import RowFault, at
from nemo_lite.engine.trained_model import open_trained
from nemo_lite.generation.completions import requests_for
from nemo_lite.generation.requests import Decoding, Generator, all_replies, before_stop
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.rollouts.tools import calls_in, check_template, run_calls, schemas_of
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.imports import imported

_MOST_TURNS = 16  # Of the model, for one message. A small model may call a tool for ever.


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


def chat(settings: Settings, system: str | None, tools: Sequence[str] = ()) -> None:
    """`tools` are the import paths of the functions that the model may call."""
    settings, source = open_trained(settings)
    hardware = Hardware.resolve(settings)
    if hardware.launched is not None:
        raise NemoLiteError("chat starts its own ranks. Run it without torchrun or srun.")
    if source.head_size is not None:
        raise NemoLiteError(f"{source.name} gives scores, not replies. Use nemo-lite predict.")
    prompter = Prompter(source, settings.data, datetime.date.today())
    with at("The conversation"):
        stop_ids = prompter.stop_ids(has_conversations=True)
    functions = [imported("--tools", name) for name in tools]
    options = {"tools": schemas_of("--tools", functions)} if functions else {}
    if functions:
        check_template(prompter, options["tools"])
    replier = Replier.place(settings, source, hardware, one_copy=True)
    decoding = Decoding(settings.generate, stop_ids, prompter.decode)

    def converse(loaded: AbstractContextManager[Generator]) -> None:
        with loaded as generator:
            _Conversation(generator, prompter, decoding, functions, options).run(system, settings.seed)

    if replier.hardware.layout.world_size > 1:
        converse(remote_generator(replier, decoding))
    else:
        run_on_ranks(
            lambda: converse(keeping_cache(replier.loaded())), replier.hardware, settings.parallel.timeout
        )


@dataclass(frozen=True)
class _Conversation:
    generator: Generator
    prompter: Prompter
    decoding: Decoding
    functions: list[Callable[..., Any]]
    options: dict[str, Any]  # For the chat template.

    def run(self, system: str | None, seed: int) -> None:
        opening: list[Message] = [{"role": "system", "content": system}] if system else []
        messages = opening
        for turn, line in enumerate(_lines_of_user()):
            if line == "/clear":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            with at("The conversation"):
                self.prompter.encode(asked, self.options)
            try:
                if answered := self._answered(asked, (seed, turn)):
                    self.prompter.encode([*answered, asked[-1]], self.options)
                    messages = answered
            except RowFault:  # Some templates refuse a turn that is only a thought.
                console.warn(
                    "The chat template cannot hold this reply, so the conversation goes on without it."
                )

    def _answered(self, messages: list[Message], seed: tuple[int, ...]) -> list[Message] | None:
        """The conversation with the model's turns and their tools' results. None if it has grown too long."""
        for count in range(_MOST_TURNS):
            prompt = self.prompter.encode(messages, self.options)
            if len(prompt) >= self.prompter.context:
                console.warn(
                    f"This is more than the model's {self.prompter.context:,} tokens. /clear starts anew."
                )
                return None
            reply, calls = self._reply(prompt, (*seed, count) if count else seed)
            messages = [*messages, reply]
            if not calls:
                return messages
            try:
                messages += [self._result(call, len(messages) + place) for place, call in enumerate(calls)]
            except KeyboardInterrupt:
                return None
        console.warn(f"The model has called tools {_MOST_TURNS} times in a row, so it is your turn.")
        return messages

    def _reply(self, prompt: list[int], seed: tuple[int, ...]) -> tuple[Message, list[dict[str, Any]]]:
        """The message, and the calls to run. An unfinished message has none."""
        (request,) = requests_for(prompt, self.prompter, self.decoding.settings, seed)
        printer, reply = _Printer(self.prompter, self.decoding.settings.stop), None
        with suppress(KeyboardInterrupt):  # It ends the reply, and the conversation goes on.
            (reply,) = all_replies(self.generator, [request], replace(self.decoding, watch=printer.watch))
            printer.watch(reply.tokens)
        message = self.prompter.message(text := printer.end(), prompt, self.options.get("tools"))
        if reply and reply.is_cut:
            console.warn(
                f"The reply was cut off at {request.max_new_tokens} tokens (generate.max_new_tokens)."
            )
        may_call = self.functions and reply is not None and not reply.is_cut
        return message, calls_in(message, text, self.prompter) if may_call else []

    def _result(self, call: dict[str, Any], place: int) -> Message:
        """The call is shown before it runs. It gets an id, by which some templates find its result."""
        name, arguments = call["function"]["name"], call["function"]["arguments"] or {}
        console.info(f"[call] {name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})")
        (result,) = run_calls([call], self.functions).messages
        console.info(f"[result] {result['content']}")
        return result | {"tool_call_id": call.setdefault("id", f"call{place:05}")}


def _lines_of_user() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and a history)
        console.info("/clear starts a new conversation. /exit or Ctrl-D ends the chat.")
    with suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
