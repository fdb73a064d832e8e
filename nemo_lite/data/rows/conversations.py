"""Conversations in OpenAI's and ShareGPT's spellings, in the one form that chat templates read."""

import json
from typing import Any

from nemo_lite.data.rows.columns import folded
from nemo_lite.data.values import RowFault, listed, parse_embedded, show

type Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_OTHER_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_OTHER_KEYS = {
    "from": "role",
    "value": "content",
    "function_call": "tool_calls",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "loss": "weight",
}


def conversation(value: Any, field: str) -> list[Message]:
    value = structure(value, field)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise RowFault(f"{field} must be a list of messages, but is {show(value)}")
    messages = []
    for number, item in enumerate(value, 1):
        try:
            messages.append(_message(item))
        except RowFault as error:
            raise RowFault(f"{field}, message {number}: {error}") from None
    return messages


def awaits_answer(fields: dict[str, Any]) -> bool:
    """Whether the row has messages, and the assistant has yet to answer them."""
    return bool(fields.get("messages")) and fields["messages"][-1]["role"] != "assistant"


def structure(value: Any, what: str) -> Any:
    """Read a value that must be a list or an object. If it is a string, the string holds its JSON."""
    return parse_embedded(value, what) if isinstance(value, str) else value


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = structure(value, what)
    if value is None:
        return []
    items = [structure(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise RowFault(f"{what} must be a list of objects, but is {show(value)}")
    return items


def _message(item: Any) -> Message:
    item = structure(item, "it")
    if not isinstance(item, dict):
        raise RowFault(f"it must be an object with a role and content, but is {show(item)}")
    given = {folded(key): value for key, value in item.items() if value is not None}
    given = {_OTHER_KEYS[key]: value for key, value in given.items() if key in _OTHER_KEYS} | given
    if "role" not in given:
        raise RowFault(f"it has no role, only {listed(item)}")
    spelled = folded(str(given["role"]))
    role = _OTHER_ROLES.get(spelled, spelled)
    if role not in ROLES:
        raise RowFault(f"the role {show(given['role'])} is none of {', '.join(ROLES)}")
    if spelled in ("function_call", "tool_call") and not given.get("tool_calls"):
        given["tool_calls"] = given.pop("content", None)

    calls = [_tool_call(call) for call in objects(given.get("tool_calls") or None, "tool_calls")]
    if "content" not in given and not calls:
        raise RowFault("it has no content")
    message: Message = {"role": role, "content": _content(given.get("content", ""), role)}
    if calls:
        message["tool_calls"] = calls
    for key in ("name", "tool_call_id", "reasoning_content"):
        if isinstance(given.get(key), dict | list):
            raise RowFault(f"{key} must be text, but is {show(given[key])}")
        if given.get(key, "") != "":
            message[key] = str(given[key])
    if "weight" in given:
        if given["weight"] not in (0, 1):
            raise RowFault(f"weight must be 0 or 1, but is {show(given['weight'])}")
        message["weight"] = int(given["weight"])
    return message


def _content(value: Any, role: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(_is_text_part(part) for part in value) and (value or role != "tool"):
        return "".join(part["text"] for part in value)
    kinds = [part.get("type") for part in value if isinstance(part, dict)] if isinstance(value, list) else []
    has_media = any(
        str(kind).removeprefix("input_").startswith(("image", "audio", "video")) for kind in kinds
    )
    if role == "tool" and not has_media:
        return json.dumps(value, ensure_ascii=False)
    if others := [kind for kind in kinds if kind not in (None, "text")]:
        raise RowFault(f"its content has a part of type {show(others[0])}, and only text is supported")
    raise RowFault(f"its content must be text, but is {show(value)}")


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in ("text", "input_text", "output_text")
        and isinstance(part.get("text"), str)
    )


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = structure(call.get("function") or call, "a tool call's function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowFault(f"a tool call needs a function's name, but is {show(call)}")
    what = f"`arguments` of the call to {show(function['name'])}"
    arguments = structure(function.get("arguments") or function.get("parameters") or {}, what)
    if not isinstance(arguments, dict):
        raise RowFault(f"{what} must be an object, but is {show(arguments)}")
    identity = {} if call.get("id") is None else {"id": call["id"]}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
