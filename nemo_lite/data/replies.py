"""A reply as the model wrote it, parsed into a message: its content, its reasoning and its tool calls.

transformers' `parse_response` needs a grammar for each chat template, which few tokenizers bring, and it
fails on a call that is cut off. The published templates share a few forms of markup, which are listed here.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nemo_lite.data.rows.conversations import Message
from nemo_lite.data.rows.tools import tool_calls
from nemo_lite.data.values import RowFault

Tags = tuple[str, str]  # What opens a stretch of text, and what closes it.
Tools = list[dict[str, Any]]

_BAR, _LOW = "\uff5c", "\u2581"  # DeepSeek's tokens have these for a bar and an underscore.
_THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_CALLS = (
    ("<tool_call>", "</tool_call>"),
    ("<|tool_call>", "<tool_call|>"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    ("<function_calls>", "</function_calls>"),
    ("<atem:function_calls>", "</atem:function_calls>"),
    (f"<{_BAR}tool{_LOW}calls{_LOW}begin{_BAR}>", f"<{_BAR}tool{_LOW}calls{_LOW}end{_BAR}>"),
    (f"<{_BAR}DSML{_BAR} calls>", f"</{_BAR}DSML{_BAR} calls>"),
    ("[TOOL_CALLS]", ""),  # Mistral's call runs to the next one.
)
# Llama 3 writes a call as a reply that is nothing but JSON.
_BARE_CALL = re.compile(r'\A\s*(?:<\|python_tag\|>)?(\{\s*"name":.*"parameters":.*)', re.S)
_BARE_START = re.compile(r'\s*(?:<\|python_tag\|>|\{\s*"name":)')
_RESPONSE = re.compile(r"<\|(?:START|END)_RESPONSE\|>")  # Cohere's tokens around the content.

# gpt-oss, Muse and Inkling write a turn as several parts. Each has a header that says what its body is.
_PART_END = re.compile(r"<\|(?:end|eom|call|end_message)\|>")
_PART = re.compile(r"(.*(?:<\|message\|>|<\|content_(?:text|thinking|invoke_tool_json)\|>))(.*)", re.S)
_HEADER_START = re.compile(r"\s*(?:<\|(?:start|channel|message_model|content_\w+)\|>)| (?:to=|to?\Z)")
_THOUGHT_HEADER = re.compile(r"(?:analysis<\|message|to=self<\|message|<\|content_thinking)\|>$")
_RECIPIENT = re.compile(r"to=(?!(?:user|self|commentary)<)(?:functions\.)?([^\s<]+)")

# Each of these finds the name and the arguments of every call between a pair of `_CALLS`.
_NAMED_CALLS = (
    r"<function=([^>]+)>(.*?)</function>",
    r'invoke name="([^"]+)">(.*?)</[^<>]*invoke>',
    rf"function<{_BAR}tool{_LOW}sep{_BAR}>([^\n<]+)\n```json(.*?)```<{_BAR}",
    rf"([^<>]+)<{_BAR}tool{_LOW}sep{_BAR}>(.*?)<{_BAR}",
    r"^call:([^{]+)(.*)",
    r"^([\w.-]+)\[ARGS\](.*)",
    r"^([\w.-]+)\s*(<arg_key>.*|$)",
)
_TAGGED_ARGUMENTS = (
    r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    r'parameter name="(?P<key>[^"]+)"(?P<text> string="true")?[^>]*>(?P<value>.*?)</[^<>]*parameter>',
    r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
_MALFORMED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, RowFault)


@dataclass(frozen=True)
class ReplyParser:
    """By default it knows all markup, which suits a reply whose chat template is unknown."""

    thoughts: tuple[Tags, ...] = _THOUGHTS
    calls: tuple[Tags, ...] = _CALLS
    has_parts: bool = True
    has_bare_calls: bool = True

    @classmethod
    def of(cls, source: str, sample: str, own_thought: Tags | None = None) -> "ReplyParser":
        """The parser for one template, given its source and some turns. Other markup stays plain text."""
        thoughts = tuple(tags for tags in _THOUGHTS if any(tag in source + sample for tag in tags))
        has_parts = bool(_PART.match(sample))
        if own_thought and not thoughts and not has_parts:
            thoughts = (own_thought,)
        calls = tuple(tags for tags in _CALLS if tags[0] in source + sample)
        return cls(thoughts, calls, has_parts, bool(_BARE_CALL.match(sample)))

    def parse(self, reply: str, prompt: str | None = None, tools: Tools | None = None) -> Message:
        """The end of `prompt` tells whether the reply starts inside a thought. `tools` give arguments types.

        A thought that is never closed leaves no content. A call that is malformed or cut off stays text.
        """
        thought, text = self._split_thought(reply, prompt)
        thoughts, texts, calls = [thought], [], []
        for header, body in self._parts(text):
            if (found := _calls_in_part(header, body)) is not None:
                calls += found
            elif _THOUGHT_HEADER.search(header):
                thoughts.append(body)
            else:
                texts.append(self._without_calls(body, calls, tools or []))
        content = _RESPONSE.sub("", "\n\n".join(filter(None, texts)))
        message: Message = {"role": "assistant", "content": content if content == reply else content.strip()}
        if reasoning := "\n\n".join(filter(None, map(str.strip, thoughts))):
            message["reasoning_content"] = reasoning
        return message | ({"tool_calls": calls} if calls else {})

    def has_bad_call(self, reply: str, message: Message) -> bool:
        """Whether the reply, which was parsed into `message`, begins a call that could not be read."""
        if any(opening in message["content"] for opening, _ in self.calls):
            return True
        headers = (header for header, _ in self._parts(reply))
        return "tool_calls" not in message and (
            any("invoke_tool_json" in header or _RECIPIENT.search(header) for header in headers)
            or bool(self.has_bare_calls and _BARE_START.match(message["content"]))
        )

    def _split_thought(self, reply: str, prompt: str | None) -> tuple[str, str]:
        """A thought comes first in a turn. Later on, its tags are text that the model quotes."""
        start = reply.lstrip()
        for opening, closing in self.thoughts:
            if prompt is None:
                is_open = closing in reply and opening not in reply
            else:
                is_open = prompt.rstrip().endswith(opening)
            if is_open or start.startswith((opening, closing)):
                thought, _, text = start.removeprefix(opening).partition(closing)
                return thought, text
            if opening.startswith(start) and start.startswith("<|channel>"):  # The tag itself is cut off.
                return "", ""
        return "", reply

    def _parts(self, text: str) -> Iterator[tuple[str, str]]:
        """The header and the body of each part. A turn that has no headers is one part."""
        if not self.has_parts or not (_PART.match(text) or _HEADER_START.match(text)):
            yield "", text
            return
        for part in _PART_END.split(text):
            if match := _PART.match(part):
                yield match[1], match[2]
            elif not _HEADER_START.match(part):  # A header that is cut off has no body.
                yield "", part

    def _without_calls(self, text: str, calls: Tools, tools: Tools) -> str:
        """The calls move from the text to `calls`."""

        def take(match: re.Match[str]) -> str:
            with suppress(*_MALFORMED):
                if found := _read_calls(match[1].strip(), tools):
                    calls.extend(found)
                    return ""
            return match[0]

        for opening, closing in self.calls:
            end = re.escape(closing) or rf"(?={re.escape(opening)}|\Z)"
            text = re.sub(rf"{re.escape(opening)}(.*?){end}", take, text, flags=re.S)
        return _BARE_CALL.sub(take, text) if self.has_bare_calls else text


def _calls_in_part(header: str, body: str) -> Tools | None:
    """The call of a part whose header says that its body is one, as JSON."""
    with suppress(*_MALFORMED):
        if "invoke_tool_json" in header:
            return tool_calls(json.loads(body))
        if recipient := _RECIPIENT.search(header):
            return tool_calls({"name": recipient[1], "arguments": json.loads(body)})
    return None


def _read_calls(text: str, tools: Tools) -> Tools:
    if re.match(r"\[?\s*\{", text):
        return tool_calls(json.loads(text))
    if re.match(r"\[?[\w.]+\(", text):
        return tool_calls(_python_calls(text))
    found = next(filter(None, (re.findall(pattern, text, re.S) for pattern in _NAMED_CALLS)), [])
    return tool_calls([{"name": name, "arguments": _arguments(name, rest, tools)} for name, rest in found])


def _python_calls(text: str) -> Tools:
    """LFM2 writes a list of calls, and OLMo 3 writes one on each line."""
    values = [getattr(line, "value", line) for line in ast.parse(text).body]
    nodes: list[Any] = [node for value in values for node in getattr(value, "elts", [value])]
    if not all(isinstance(node, ast.Call) and not node.args for node in nodes):
        raise ValueError("these are no calls with keywords")
    return [
        {
            "name": ast.unparse(node.func),
            "arguments": {each.arg: _literal(ast.unparse(each.value)) for each in node.keywords},
        }
        for node in nodes
    ]


def _arguments(name: str, text: str, tools: Tools) -> Any:
    if text.lstrip().startswith("{"):
        return _literal(_with_quotes(text.strip()))
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((each.get("parameters") or {} for each in functions if each.get("name") == name), {})
    arguments = {}
    for match in (match for pattern in _TAGGED_ARGUMENTS for match in re.finditer(pattern, text, re.S)):
        # Tags write the number 3 and the text "3" alike, so only the tool's schema tells them apart.
        declared = (schema.get("properties") or {}).get(match["key"]) or {}
        is_text = match.groupdict().get("text") or declared.get("type") == "string"
        arguments[match["key"]] = match["value"] if is_text else _literal(match["value"])
    return arguments


def _with_quotes(text: str) -> str:
    """Gemma 4 leaves the keys bare, and quotes strings with a token. JSON stays as it is."""

    def quoted(match: re.Match[str]) -> str:
        return match[0] if match.lastindex is None else json.dumps(match[match.lastindex])

    return re.sub(r'<\|"\|>(.*?)<\|"\|>|"(?:\\.|[^"\\])*"|([\w$.-]+)(?=:)', quoted, text, flags=re.S)


def _literal(text: str) -> Any:
    """Templates spell values as JSON or as Python does. Anything else is a string."""
    with suppress(*_MALFORMED):
        return json.loads(text)
    with suppress(*_MALFORMED):
        tree = ast.parse(text, mode="eval")
        return json.loads(json.dumps(ast.literal_eval(_JsonConstants().visit(tree))))
    return text


class _JsonConstants(ast.NodeTransformer):
    """A call in Python's syntax may hold true, false and null within its lists and objects."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))
