"""What a conversation holds, but the chat template did not write."""

from collections import Counter

from nemo_lite.data.rows.conversations import SYSTEM_ROLES, Message
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.report import Finding


def dropped_parts(
    template: ChatTemplate, messages: list[Message], options: Options, text: str, trained: list[int]
) -> tuple[set[Finding], list[int]]:
    """The findings, and those of the `trained` turns that are still worth training in `text`."""
    found: set[Finding] = set()
    emptied = set()
    for index in trained:
        message = messages[index]
        if (reasoning := _reasoning(message)) not in text:
            if found.isdisjoint((Finding.EARLIER_REASONING_DROPPED, Finding.REASONING_DROPPED)):
                is_kept_if_last = reasoning in template.render(messages[: index + 1], options)
                found.add(Finding.EARLIER_REASONING_DROPPED if is_kept_if_last else Finding.REASONING_DROPPED)
            if not _answer(message) and "tool_calls" not in message:
                emptied.add(index)
    for message in messages:
        if message["role"] in SYSTEM_ROLES and message["content"].strip() not in text:
            found.add(Finding.SYSTEM_DROPPED)
        if "tool_calls" in message and _answer(message) not in text:
            found.add(Finding.TEXT_DROPPED)
    if _drops_tools(messages, options, text):
        found.add(Finding.TOOLS_DROPPED)
    # Without its calls, a turn would teach the model to stop where it should call.
    calling = {index for index in trained if "tool_calls" in messages[index]}
    if calling and _ignores_calls(template, messages, options, text, calling):
        emptied |= calling
    if emptied:
        found.add(Finding.TURN_EMPTIED)
    return found, [index for index in trained if index not in emptied]


def _reasoning(message: Message) -> str:
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return message.get("reasoning_content", inline).strip()


def _answer(message: Message) -> str:
    return message["content"].rpartition("</think>")[2].strip()


def _ignores_calls(
    template: ChatTemplate, messages: list[Message], options: Options, text: str, calling: set[int]
) -> bool:
    """Whether the text stays the same when the calls get other names."""
    renamed = list(messages)
    for index in calling:
        calls = [
            call | {"function": call["function"] | {"name": "other_name"}}
            for call in messages[index]["tool_calls"]
        ]
        renamed[index] = messages[index] | {"tool_calls": calls}
    return template.render(renamed, options) == text


def _drops_tools(messages: list[Message], options: Options, text: str) -> bool:
    """Each schema and each call writes its tool's name once more than the messages themselves do."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    tools = [*(options.get("tools") or ()), *calls]
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    names = Counter(str(each["name"]) for each in functions if isinstance(each, dict) and "name" in each)
    if not names:
        return False
    # A template may repeat the name in each result, which hides a lost call. Its arguments still show it.
    values = [value for call in calls for value in call["function"]["arguments"].values()]
    words = [value for value in values if isinstance(value, str) and value.isascii() and value.isalnum()]
    if any(word not in text for word in words):
        return True
    written = [content for message in messages if (content := message["content"].strip()) in text]
    return any(
        text.count(name) < count + sum(content.count(name) for content in written)
        for name, count in names.items()
    )
