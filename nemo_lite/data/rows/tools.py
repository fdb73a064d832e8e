"""Tool schemas and tool calls in the spellings of other trainers, in the form that a server gets them."""

import re
from typing import Any

from nemo_lite.data.values import RowFault, objects, show, structure

_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.S)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)


class Arguments(dict[str, Any]):
    """A call's arguments. A template that wants a string gets `text`, the JSON as the row wrote it."""

    text: str | None = None


def tool_schemas(value: Any, what: str) -> list[dict[str, Any]]:
    return [_wrapped(tool) for tool in objects(value, what)]


def tool_calls(value: Any) -> list[dict[str, Any]]:
    return [_call(call) for call in objects(value or None, "tool_calls")]


def split_call_text(value: Any) -> tuple[str, Any]:
    """A `function_call` message holds its calls as JSON, perhaps in tags and after a block of reasoning."""
    if not isinstance(value, str):
        return "", value
    thought = match[0] if (match := _LEADING_THOUGHT.match(value)) else ""
    rest = value.removeprefix(thought)
    is_tagged = not _TAGGED_CALL.sub("", rest).strip()
    return thought, _TAGGED_CALL.findall(rest) if is_tagged else rest


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    function = {
        "parameters" if key == "input_schema" else key: item for key, item in tool.items() if key != "type"
    }
    return {"type": "function", "function": function}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = structure(call.get("function") or call, "a tool call's function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowFault(f"a tool call needs a function's name, but is {show(call)}")
    what = f"`arguments` of the call to {show(function['name'])}"
    given: Any = next(filter(None, map(function.get, ("arguments", "parameters", "input", "args"))), {})
    text = None
    while isinstance(given, str):  # Some exports encode the JSON twice.
        text, given = given, structure(given, what)
    if not isinstance(given, dict):
        raise RowFault(f"{what} must be an object, but is {show(given)}")
    arguments = Arguments(given)
    arguments.text = text
    id_ = call.get("call_id", call.get("id"))
    identity = {} if id_ is None else {"id": id_}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
