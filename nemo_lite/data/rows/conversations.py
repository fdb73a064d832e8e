"""Conversations as OpenAI and other trainers spell them, in the one form that chat templates read."""

import json
import math
from collections.abc import Collection
from itertools import takewhile
from typing import Any

from nemo_lite.data.rows.columns import folded
from nemo_lite.data.rows.tools import split_call_text, tool_calls
from nemo_lite.data.values import RowFault, as_weight, listed, objects, show, structure, truth

type Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
UNREAD = "unread"  # A message lists its ignored keys here, until `FieldReader` moves them to the row.
_CALL_ROLES = ("function_call", "tool_call")
_OTHER_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "ai", *_CALL_ROLES], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_OTHER_KEYS = {
    "from": "role",
    "value": "content",
    "function_call": "tool_calls",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "refusal": "content",
    "loss": "weight",
}
# Each flag, with the value that keeps a turn out of the loss.
_FLAGS = {
    **dict.fromkeys(["train", "training", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"], False),
    "masked": True,
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "summary_text", "reasoning_text")
_CALL_PARTS = ("tool_call", "tool_use")
_PART_VALUES = ("text", "value", "content", "thinking", "refusal")


def conversation(value: Any, field: str) -> list[Message]:
    value = structure(value, field)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise RowFault(f"{field} must be a list of messages, but is {show(value)}")
    messages: list[Message] = []
    for number, item in enumerate(value, 1):
        try:
            read = [_message(each) for each in _split_tool_results(structure(item, "it"))]
        except RowFault as error:
            raise RowFault(f"{field}, message {number}: {error}") from None
        for message in read:
            if messages and _continues(messages[-1], message):
                _extend(messages[-1], message)
            else:
                messages.append(message)
    return messages


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def awaits_answer(fields: dict[str, Any]) -> bool:
    """Whether the row has messages, and the assistant has yet to answer them."""
    return bool(fields.get("messages")) and fields["messages"][-1]["role"] != "assistant"


def only_repeats(value: Any, read: Collection[Any]) -> bool:
    """Whether all text of `value` is also in what was `read`, as when a column holds a chat's question."""
    if value in read:
        return True
    known = [text for part in read for text in _texts(part)]
    return all(any(text.strip() in each for each in known) for text in _texts(value))


def _texts(value: Any) -> list[str]:
    items = value if is_conversation(value) else [value]
    found = [item.get("content") if isinstance(item, dict) else item for item in items]
    return [text for text in found if isinstance(text, str) and text.strip()]


def _continues(turn: Message, message: Message) -> bool:
    """ms-swift and OpenAI's Responses format give one turn's reasoning, text and calls a message each."""
    if not turn["role"] == message["role"] == "assistant":
        return False
    if "reasoning_content" in turn and not turn["content"] and "tool_calls" not in turn:
        return "reasoning_content" not in message
    is_bare_call = "tool_calls" in message and not message["content"] and "reasoning_content" not in message
    return is_bare_call and turn.get("weight", 1) == message.get("weight", 1)


def _extend(turn: Message, message: Message) -> None:
    for key, value in message.items():
        turn[key] = turn[key] + value if key in turn and key in ("content", "tool_calls", UNREAD) else value


def _split_tool_results(item: Any) -> list[Any]:
    """In Anthropic's format, tools' results are the first parts of a user's message."""
    parts = item.get("content") if isinstance(item, dict) and item.get("role") == "user" else None
    if not isinstance(parts, list) or not (results := list(takewhile(_is_result, parts))):
        return [item]
    items = []
    for result in results:
        given = {key: value for key, value in result.items() if key != "type" and value is not None}
        if given.get("is_error") is False:
            del given["is_error"]
        call_id = given.pop("tool_use_id", None)
        items.append(item | {"role": "tool", "content": "", "tool_call_id": call_id} | given)
    return items + ([item | {"content": rest}] if (rest := parts[len(results) :]) else [])


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise RowFault(f"it must be an object with a role and content, but is {show(item)}")
    given = {folded(key): value for key, value in _with_role(item).items() if value is not None}
    for other, ours in _OTHER_KEYS.items():
        if other in given and given.get(ours, given[other]) == given[other]:
            given[ours] = given.pop(other)
    if "role" not in given:
        filled = [key for key, value in item.items() if value is not None]
        raise RowFault(f"it has no role, only {listed(filled)}")
    spelled = given.pop("role")
    role = _OTHER_ROLES.get(folded(str(spelled)), folded(str(spelled)))
    if role not in ROLES:
        raise RowFault(f"the role {show(spelled)} is none of {', '.join(ROLES)}")
    if folded(spelled) in _CALL_ROLES and not given.get("tool_calls"):
        given["content"], given["tool_calls"] = split_call_text(given.get("content") or None)
        if not given["tool_calls"]:
            raise RowFault("it has no content")
    if not any(key in given for key in ("content", "reasoning_content")) and not given.get("tool_calls"):
        raise RowFault("it has no content")

    # What is read is taken out of `given`, so that the rest can be named in a warning.
    message: Message = {"role": role, "content": _content(given, role)}
    if calls := tool_calls(given.pop("tool_calls", None)):
        message["tool_calls"] = calls
    for key in ("name", "tool_call_id", "reasoning_content"):
        if isinstance(text := given.pop(key, ""), dict | list):
            raise RowFault(f"{key} must be text, but is {show(text)}")
        if text != "":
            message[key] = str(text)
    if (weight := _weight(given)) is not None:
        message["weight"] = weight
    unread = [f"the message key {show(key)}" for key, value in given.items() if value not in ("", [], {})]
    if role != "assistant" and message.get("weight"):
        unread.append(f"the flag that asks to train a {role} message (only the assistant is trained)")
    if unread:
        message[UNREAD] = unread
    return message


def _with_role(item: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's Responses format, calls, results and reasoning are items with a type and no role."""
    kind, rest = item.get("type"), {key: value for key, value in item.items() if key != "type"}
    if kind == "message":
        return rest
    if "role" in item or "from" in item:
        return item
    if kind == "function_call":
        return {"role": "assistant", "tool_calls": [rest]}
    if kind == "function_call_output":
        return {"role": "tool", "content": rest.get("output"), "tool_call_id": rest.get("call_id")}
    if kind == "reasoning":
        parts = objects(rest.get("content") or rest.get("summary"), "its reasoning")
        return {"role": "assistant", "reasoning": "\n\n".join(str(_part_value(part)) for part in parts)}
    return item


def _weight(given: dict[str, Any]) -> float | None:
    weights = [as_weight(given.pop("weight"))] if "weight" in given else []
    for flag in _FLAGS.keys() & given.keys():
        if (value := truth(given[flag])) is not None:
            weights.append(int(value != _FLAGS[flag]))
            del given[flag]
    return math.prod(weights) if weights else None


def _content(given: dict[str, Any], role: str) -> str:
    """The message's text. Parts that hold reasoning or calls move to those keys of `given`."""
    value = given.pop("content", "")
    if isinstance(value, str):
        return value
    parts: list[Any] = value if isinstance(value, list) else [None]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    known = _TEXT_PARTS + (_REASONING_PARTS + _CALL_PARTS if role == "assistant" else ())
    are_parts = all(
        kind in known and (kind in _CALL_PARTS or isinstance(_part_value(part), str))
        for kind, part in zip(kinds, parts, strict=True)
    )
    if are_parts and (parts or role != "tool"):
        return _join_parts(parts, given)
    has_media = any(
        str(kind).removeprefix("input_").startswith(("image", "audio", "video")) for kind in kinds
    )
    if role == "tool" and not has_media:
        return json.dumps(value, ensure_ascii=False)
    if others := [kind for kind in kinds if kind is not None and kind not in known]:
        raise RowFault(f"its content has a part of type {show(others[0])}, and only text is supported")
    raise RowFault(f"its content must be text, but is {show(value)}")


def _join_parts(parts: list[dict[str, Any]], given: dict[str, Any]) -> str:
    text = ""
    for part in parts:
        if part["type"] in _CALL_PARTS:
            call = _part_value(part) or part.get("tool_call") or part
            given["tool_calls"] = [*objects(given.get("tool_calls"), "tool_calls"), call]
            continue
        if part["type"] in _REASONING_PARTS:
            given["reasoning_content"] = f"{given.get('reasoning_content', '')}{_part_value(part)}"
        else:
            text += _part_value(part)
        others = part.keys() - {"type", *_PART_VALUES}
        given |= {f"content.{key}": part[key] for key in sorted(others) if part[key] is not None}
    return text


def _part_value(part: dict[str, Any]) -> Any:
    return next((part[key] for key in _PART_VALUES if part.get(key) is not None), None)
