"""What a conversation holds, but the chat template does not write.

A template may trim, escape or repeat a text, so searching for the text itself proves little. Each part gets
a tag of its own instead, and the rendering is searched for the tags.
"""

from dataclasses import dataclass, field
from typing import Any

from nemo_lite.data.rows.conversations import SYSTEM_ROLES, Message
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.report import Finding
from nemo_lite.data.tokens.thoughts import answer_of, closes_thought, reasoning_of
from nemo_lite.data.tokens.turns import Turn
from nemo_lite.data.values import RowFault


def dropped_from_context(
    template: ChatTemplate, messages: list[Message], options: Options, text: str, is_prompt: bool
) -> set[Finding]:
    """Tools, calls, results and system messages that `text`, the rendering of `messages`, lacks."""
    tags = _Tags()
    tagged = [tags.in_context(message, text) for message in messages]
    if tools := (template.options | options).get("tools"):
        options = options | {"tools": list(map(tags.in_schema, tools))}
    return set(tags.missing(template.render(tagged, options, is_prompt))) if tags.findings else set()


def check_writes_tools(template: ChatTemplate, prompt: Any, options: Options) -> None:
    """A reply to a prompt that has lost its tools, calls or results would say nothing of the model."""
    if options.get("tools") or any(message["role"] == "tool" for message in prompt):
        found = dropped_from_context(template, prompt, options, "", is_prompt=True)
        if found & {Finding.TOOLS_DROPPED, Finding.CALLS_DROPPED}:
            raise RowFault(
                "the chat template does not write the tools, their calls or their results. "
                "Set data.chat_template=with_tools"
            )


def dropped_from_turn(
    template: ChatTemplate, messages: list[Message], options: Options, turn: Turn
) -> tuple[set[Finding], bool]:
    """What `turn` lacks of the last message, and whether enough of it is left to train on."""
    message, missing = messages[-1], []
    calls, reasoning = message.get("tool_calls", ()), reasoning_of(message)
    if calls:
        tags = _Tags()
        tagged = tags.in_calls(message)
        if answer_of(message):
            tagged["content"] += tags.new(Finding.TEXT_DROPPED)
        missing = tags.missing(template.render([*messages[:-1], tagged], options))
    # To Gemma 4, whose thoughts have other tags, a <think> block is part of the answer.
    is_thought = "reasoning_content" in message or turn.prompt.rstrip().endswith("</think>")
    if reasoning and is_thought and closes_thought(turn.prompt):
        missing.append(Finding.THINKING_IS_OFF)
    elif reasoning not in turn.reply:
        missing.append(Finding.REASONING_DROPPED)
    # Without its calls, a turn would teach the model to stop where it should call.
    if calls:
        return set(missing), missing.count(Finding.CALLS_DROPPED) < len(calls)
    return set(missing), not missing or bool(answer_of(message))


@dataclass
class _Tags:
    findings: dict[str, Finding] = field(default_factory=dict)  # What it means if a tag is missing.

    def new(self, finding: Finding) -> str:
        self.findings[tag := f"Probe{len(self.findings)}Tag"] = finding
        return tag

    def missing(self, text: str) -> list[Finding]:
        return [finding for tag, finding in self.findings.items() if tag not in text]

    def in_context(self, message: Message, text: str) -> Message:
        if message["role"] == "tool":
            return message | {"content": message["content"] + self.new(Finding.CALLS_DROPPED)}
        # A system message that is plainly there needs no tag, which spares most rows a second rendering.
        if message["role"] in SYSTEM_ROLES and message["content"].strip() not in text:
            return message | {"content": message["content"] + self.new(Finding.SYSTEM_DROPPED)}
        return self.in_calls(message) if "tool_calls" in message else message

    def in_calls(self, message: Message) -> Message:
        """The tag is an argument, as a template may repeat the name of a lost call in its result."""
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"] | {"probe": self.new(Finding.CALLS_DROPPED)}
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    def in_schema(self, tool: Any) -> Any:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            return tool
        return tool | {
            "function": function | {"name": f"{function['name']}{self.new(Finding.TOOLS_DROPPED)}"}
        }
