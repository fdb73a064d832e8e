"""The functions that a model may call, with TRL's conventions. Nothing that it writes is ever run as code."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_lite.data.prompts import Prompter
from nemo_lite.data.rows.conversations import Message
from nemo_lite.data.tokens.dropped import dropped_from_context
from nemo_lite.data.tokens.markers import TOOL_PROBE
from nemo_lite.data.tokens.turns import served_turn
from nemo_lite.data.values import RowFault
from nemo_lite.rewards.timeouts import event_loop
from nemo_lite.support.errors import NemoLiteError

_TAG = "ProbeArgument"
_UNREADABLE = {"function": {"name": "unknown", "arguments": None}}


def schemas_of(key: str, functions: Sequence[Any]) -> list[dict[str, Any]]:
    """What the chat template tells the model about the functions."""
    from transformers.utils import get_json_schema

    schemas = []
    for function in functions:
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:  # transformers has several kinds for this.
            raise NemoLiteError(
                f"{key}: {getattr(function, '__name__', function)!r} must be a function with type hints, and "
                f"a docstring that lists its arguments under `Args:`. {error}"
            ) from None
    names = [schema["function"]["name"] for schema in schemas]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise NemoLiteError(f"{key}: two tools are named {repeated[0]}.")
    return schemas


@dataclass(frozen=True)
class Results:
    messages: list[Message]  # One for each call.
    failures: int


def run_calls(calls: list[dict[str, Any]], functions: Sequence[Callable[..., Any]]) -> Results:
    """They run in their order. What goes wrong is the call's result, so that the model can try again."""
    by_name, messages, failures = {each.__name__: each for each in functions}, [], 0
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            if arguments is None:
                raise ValueError("The tool call is malformed.")
            if name not in by_name:
                raise ValueError(f"Tool {name} not found.")
            result = by_name[name](**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(result, event_loop()).result()
            content = str(result)
        except (Exception, SystemExit) as error:
            content, failures = str({"error": str(error)}), failures + 1
        # A tokenizer refuses half of a surrogate pair.
        name, content = (each.encode(errors="replace").decode() for each in (name, content))
        messages.append({"role": "tool", "name": name, "content": content})
    return Results(messages, failures)


def calls_in(message: Message, text: str, prompter: Prompter) -> list[dict[str, Any]]:
    """`message` is the parsed `text`. A malformed call counts as a call, and gets an error back."""
    return [*message.get("tool_calls", ()), *[_UNREADABLE] * prompter.parser.has_bad_call(text, message)]


def result_ids(
    results: list[Message], prompter: Prompter, options: dict[str, Any], has_end: bool
) -> list[int]:
    """The tokens from the end of a turn of calls through the next generation prompt.

    They are cut out of a made-up conversation, as rendering the real one might rewrite what the model wrote.
    """
    template, ids = prompter.template, [f"call{number:05}" for number in range(len(results))]
    calls = [
        {"id": id_, "type": "function", "function": {"name": result["name"], "arguments": {"key": "value"}}}
        for id_, result in zip(ids, results, strict=True)
    ]
    calls[-1]["function"]["arguments"] = {"key": _TAG}  # type: ignore[index]
    answered = [result | {"tool_call_id": id_} for id_, result in zip(ids, results, strict=True)]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    text = template.render([TOOL_PROBE[0], turn, *answered], options, True).partition(_TAG)[2]
    start, end = min(
        ((text.index(end), end) for end in template.markers.ends if end in text), default=(0, "")
    )
    if not end:
        raise RowFault("the chat template does not close a turn of tool calls.")
    tokens = prompter.tokenizer.encode(text[start:]).ids
    return tokens[len(prompter.tokenizer.encode(end).ids) * has_end :]


def check_template(prompter: Prompter, schemas: list[dict[str, Any]]) -> None:
    template, options = prompter.template, {"tools": schemas}
    try:
        turn = served_turn(template, TOOL_PROBE, 1, options)
        text = template.render(TOOL_PROBE[:3], options, True)
        result_ids([TOOL_PROBE[2]], prompter, options, True)
        is_read = "tool_calls" in prompter.parser.parse(turn.reply.removesuffix(turn.end))
        can_call = is_read and not dropped_from_context(template, TOOL_PROBE[:3], options, text, True)
    except RowFault:
        can_call = False
    if not can_call:
        raise NemoLiteError(
            "The chat template does not write tools, calls and their results in a form that we can read. "
            "Set data.chat_template=with_tools, or name a template that does."
        )
