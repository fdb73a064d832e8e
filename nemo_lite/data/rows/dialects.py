"""Rows in the forms of Alpaca, ShareGPT, OpenAI and others, rebuilt as the fields that the tasks read."""

from collections.abc import Collection
from typing import Any

from nemo_lite.data.replies import ReplyParser
from nemo_lite.data.rows.cells import holds_conversation
from nemo_lite.data.rows.conversations import (
    SYSTEM_ROLES,
    Message,
    awaits_answer,
    conversation,
    is_conversation,
)
from nemo_lite.data.rows.tools import tool_schemas
from nemo_lite.data.values import RowFault, show, structure, truth

SINGLE_ANSWERS = {"response", "completion"}
_ANSWERS = {*SINGLE_ANSWERS, "chosen"}
_CHANNELS = ReplyParser(thoughts=(("<|channel>thought", "<channel|>"),), calls=(), has_bare_calls=False)
# For each field, the fields that a task would read in its place.
_COMPETING = {
    "text": ("messages", "prompt", "completion", "response"),
    "messages": ("text", "completion", "response"),
    "input_ids": ("text", "messages", "prompt", "completion", "response", "query"),
    "response": ("completion", "chosen", "rejected"),
    "completion": ("response", "chosen", "rejected"),
    "rejected_response": ("chosen", "rejected"),
}


def is_built_from_query(values: Collection[str], renamed: Collection[str]) -> bool:
    """Whether the row's conversation is built from its query or instruction."""
    if "query" not in values:
        return False
    if "query" in renamed:
        return True
    if "messages" in values or "prompt" in values:
        return False
    # Alpaca itself has a `text` column that repeats the others.
    return "text" not in values or ("text" not in renamed and not _ANSWERS.isdisjoint(values))


def unused_parts(values: dict[str, Any], renamed: Collection[str]) -> list[str]:
    """The parts, such as `system` or `history`, that this row has but that its format does not use."""
    if is_built_from_query(values, renamed) or "preferred_output" in values or "chosen_messages" in values:
        return []
    turns = [values.get(field) for field in ("prompt", "completion", "chosen")]
    if "messages" in values or any(map(holds_conversation, turns)):
        parts = ["history"]
    else:
        parts = ["query", "input", "history", "system"] + ([] if "prompt" in values else ["response"])
    return [part for part in parts if values.get(part)]


def drop_other_formats(values: dict[str, Any], named: Collection[str]) -> None:
    """A field that the user has `named` in `data.columns` wins over those that a task would read first."""
    if not values.keys().isdisjoint(SINGLE_ANSWERS.intersection(named)):
        _drop_own_answer(values, named)
        _parse_written_answer(values, named)
    if "label" in named and "label" in values and not values.keys().isdisjoint(("messages", "completion")):
        for other in {"chosen", "rejected", "rejected_response"}.difference(named):
            values.pop(other, None)
    for field in [field for field in _COMPETING if field in named and field in values]:
        is_prompt = field == "messages" and awaits_answer(values)
        for other in ("text", "prompt") if is_prompt else _COMPETING[field]:
            if other not in named:
                values.pop(other, None)


def _drop_own_answer(values: dict[str, Any], named: Collection[str]) -> None:
    """Leave the prompt that `predict` would answer, so that a named answer replaces the row's own."""
    if "query" in named:
        return
    prompt = values.get("prompt")
    own: Any = next(
        (values[name] for name in ("completion", "chosen") if name in values.keys() - set(named)), None
    )
    if is_conversation(own) and own[0]["role"] != "assistant":  # It holds the prompt too.
        values["prompt"] = prompt if prompt and ("prompt" in named or is_conversation(prompt)) else own[:-1]
    elif is_conversation(own) and prompt:
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        values["prompt"] = asked + own[:-1]
    elif prompt is not None and ("prompt" in named or own is not None or "completion" in values):
        return
    elif messages := values.get("messages"):
        values["messages"] = (messages[:-1] if messages[-1]["role"] == "assistant" else messages) or messages
        values.pop("prompt", None)
    elif "text" in values and values.keys().isdisjoint(("prompt", "query")):
        values["prompt"] = values.pop("text")


def _parse_written_answer(values: dict[str, Any], named: Collection[str]) -> None:
    """`predict` keeps the special tokens around a reply's channels, which the template would write again."""
    is_chat = is_conversation(values.get("prompt") or values.get("messages")) or "query" in values
    for name in SINGLE_ANSWERS.intersection(named):
        if is_chat and isinstance(text := values.get(name), str) and "|>" in text:
            values[name] = [_CHANNELS.parse(text)]


def read_other_trainers_columns(values: dict[str, Any], named: Collection[str]) -> None:
    """Rename other trainers' columns to our fields. Those that do not fit the row's format stay unread."""
    if "preferred_output" in values and "chosen" not in values and "input" in values:  # OpenAI's pairs
        request = structure(values.pop("input"), "input")
        request = request if isinstance(request, dict) else {"messages": request}
        values["prompt"] = conversation(request.get("messages"), "input.messages")
        if request.get("tools"):
            values["tools"] = tool_schemas(request["tools"], "input.tools")
        _move_conversations(values, preferred_output="chosen", non_preferred_output="rejected")
    is_pair_already = not values.keys().isdisjoint(("chosen", "rejected", "rejected_response"))
    if values.get("rejected_messages") and not is_pair_already:
        _move_conversations(values, chosen_messages="chosen", rejected_messages="rejected")
        if "chosen" not in values and "messages" in values:
            values["chosen"] = list(values["messages"])
    if "kto_tag" in values and "label" not in values:
        values["label"] = values.pop("kto_tag")
    if any(is_conversation(values.get(field)) for field in ("messages", "prompt", "chosen")):
        if values.get("functions") and "tools" not in values:
            values["tools"] = tool_schemas(values.pop("functions"), "functions")
        if (thinks := truth(values.get("enable_thinking"))) is not None:
            del values["enable_thinking"]
            given = values.get("chat_template_kwargs", {})
            own = {"enable_thinking": thinks}
            values["chat_template_kwargs"] = given | own if "enable_thinking" in named else own | given


def _move_conversations(values: dict[str, Any], **ours_by_theirs: str) -> None:
    for theirs, ours in ours_by_theirs.items():
        if theirs in values:
            values[ours] = conversation(values.pop(theirs), theirs)


def join_parts(values: dict[str, Any], renamed: Collection[str]) -> None:
    """Join the parts, such as `query` and `system`, to the fields. Conversations must have our form."""
    if is_built_from_query(values, renamed):
        _build_messages(values)
    elif _completes_prompt(values, renamed):
        if is_conversation(values["prompt"]):
            values["completion"] = _answer(values.pop("response"), "response")
        else:
            values["completion"] = _text(values, "response")
    elif "response" in values and awaits_answer(values):
        values["messages"] += _answer(values.pop("response"), "response")

    # ShareGPT's pairs give the prompt as the conversation so far.
    if awaits_answer(values) and "chosen" in values and "prompt" not in values:
        values["prompt"] = values.pop("messages")
        for field in ("chosen", "rejected"):
            if field in values:
                values[field] = _answer(values[field], field)

    if values.get("system"):
        for messages in _conversations_from_start(values):
            _add_system(messages, _text(values, "system"))


def _conversations_from_start(values: dict[str, Any]) -> list[list[Message]]:
    """The row's conversations that start at the chat's beginning, where a system message belongs."""
    answers = [
        values[field] for field in ("completion", "chosen", "rejected") if is_conversation(values.get(field))
    ]
    whole = [answer for answer in answers if answer[0]["role"] != "assistant"]
    if answers and not whole and isinstance(values.get("prompt"), str) and values["prompt"]:
        values["prompt"] = [{"role": "user", "content": values["prompt"]}]
    prompts = [values[field] for field in ("messages", "prompt") if is_conversation(values.get(field))]
    if is_conversation(values.get("prompt")):
        return prompts
    return (prompts + whole) or answers


def _completes_prompt(values: dict[str, Any], renamed: Collection[str]) -> bool:
    if "prompt" not in values or "response" not in values or "completion" in values or "chosen" in values:
        return False
    # Chat data sets often repeat their last exchange in these two columns.
    return "messages" not in values or "prompt" in renamed or "response" in renamed


def _build_messages(values: dict[str, Any]) -> None:
    messages = _history(values.get("history") or [])
    if is_conversation(values["query"]):  # The `input` of OpenAI's Responses format is one.
        messages += conversation(values.pop("query"), "query")
    else:
        question = [_text(values, part) for part in ("query", "input") if part in values]
        messages.append({"role": "user", "content": "\n\n".join(text for text in question if text.strip())})
    answer = next((field for field in ("completion", "response") if field in values), None)
    if answer and "chosen" not in values:
        messages += _answer(values.pop(answer), answer)
    values["messages"] = messages
    for field in ("text", "prompt"):
        values.pop(field, None)


def _history(value: Any) -> list[Message]:
    pairs = structure(value, "history")
    if isinstance(pairs, list) and pairs and all(isinstance(pair, dict) for pair in pairs):
        return conversation(pairs, "history")
    if not isinstance(pairs, list) or not all(_is_exchange(pair) for pair in pairs):
        raise RowFault(f"history must be a list of [query, response] pairs, but is {show(pairs)}")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _is_exchange(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)


def _answer(value: Any, field: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": "assistant", "content": value}]
    if not isinstance(value, list | dict):
        raise RowFault(f"{field} must be text, but is {show(value)}")
    return conversation(value, field)


def _add_system(messages: list[Message], system: str) -> None:
    if messages[0]["role"] not in SYSTEM_ROLES:
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"] != system:
        raise RowFault("the system column and the conversation's system message differ. Keep one of them")


def _text(values: dict[str, Any], part: str) -> str:
    if not isinstance(values[part], str):
        raise RowFault(f"{part} must be text, but is {show(values[part])}")
    return values[part]
