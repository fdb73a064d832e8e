"""Render a conversation, and find the assistant's turns in the text.

Templates seldom mark those turns, and a shorter conversation need not be a prefix of a longer one. So a
made-up conversation shows what opens and what closes a turn, and the real text is searched for that.
"""

import datetime
import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_lite.data.tokens.report import Finding, RowFault
from nemo_lite.data.tokens.tokenizer import Vocabulary
from nemo_lite.errors import NemoLiteError

Message = dict[str, Any]
Options = dict[str, Any]  # a row's tools and chat_template_kwargs
Span = tuple[int, int]

# These would steer transformers, where a user means a variable of the template.
_RESERVED = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations"),
    *("max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
    *("sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "truncation"),
}
_PROBE = [{"role": role, "content": f"Probe{index}"} for index, role in enumerate(["user", "assistant"] * 2)]
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {}}}
_TOOL_PROBE = [
    _PROBE[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Probe2", "tool_call_id": "probecall", "name": "probe"},
]


@dataclass(frozen=True)
class Markers:
    headers: tuple[str, ...]  # what precedes an assistant's turn: after a user, then after a tool
    ends: tuple[str, ...]  # what closes it, the usual one first; none if only white space does


class ChatTemplate:
    def __init__(
        self, vocabulary: Vocabulary, text: str | None, options: Options, date: datetime.date
    ) -> None:
        self.vocabulary, self.text, self.options, self.date = vocabulary, text, options, date

    def render(self, messages: list[Message], options: Options, generation_prompt: bool = False) -> str:
        if reserved := _RESERVED.intersection(options):
            raise RowFault(f"chat_template_kwargs cannot set {min(reserved)}.")
        templates, options = self._templates, self.options | options
        template = templates.get("tool_use" if options.get("tools") else "default") or templates["default"]
        messages = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
        try:
            return self.vocabulary.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **options,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RowFault(f"the chat template fails on this conversation ({error}).") from None

    def assistant_spans(self, messages: list[Message], options: Options, text: str) -> list[Span]:
        """For each assistant message, its characters in `text`: after the header, through the end marker."""
        markers = self.markers
        if not markers.ends or not markers.headers:
            raise RowFault(
                "the chat template must open an assistant's turn with a header and close it with an end token. "
                "Choose another with data.chat_template, or give the row as prompt and completion."
            )
        # A marker that somebody typed must open or close nothing, so search a twin in which it is defaced.
        typed = [marker.strip() for marker in markers.headers + markers.ends]
        twin = _deface([messages, self.options | options], typed)
        searched = text if twin == [messages, self.options | options] else self.render(*twin)
        spans, start = [], 0
        for end in self._end_pattern.finditer(searched):
            found = [(searched.rfind(header, start, end.start()), header) for header in markers.headers]
            if starts := [index + len(header) for index, header in found if index >= 0]:
                spans.append((max(starts), end.end()))
            start = end.end()
        turns = sum(message["role"] == "assistant" for message in messages)
        if len(spans) != turns or len(searched) != len(text):
            raise RowFault(
                f"the row has {turns} assistant turns, but the chat template wrote {len(spans)} that open with "
                f"{markers.headers[0]!r} and close with {markers.ends[0]!r}. Give the row as prompt and completion."
            )
        return spans

    @cached_property
    def markers(self) -> Markers:
        whole = self.render(_PROBE, {})
        if not all(message["content"] in whole for message in _PROBE[1:]):
            raise NemoLiteError(
                "The chat template does not write a conversation's messages. See data.chat_template."
            )
        before_first, _, rest = whole.partition("Probe1")
        after_first = rest.partition("Probe2")[0]
        before_last, _, after_last = rest.partition("Probe3")

        # What a generation prompt adds, less what it does not share with real turns (an opened think block).
        bare, prompted = (self.render(_PROBE[:1], {}, flag).rpartition("Probe0")[2] for flag in (False, True))
        leads = [prompted, before_first.rpartition("Probe0")[2], before_last.rpartition("Probe2")[2]]
        lead = os.path.commonprefix(leads)
        if bare == prompted:  # Llama 2 and Mistral: whatever closes a user's or a tool's turn is the header
            headers = [lead.lstrip(), *self._tool_closers()]
        else:
            # The shared part may run into the header: `<|endoftext|>` and `<|assistant|>` start alike.
            shared = len(os.path.commonprefix([bare, lead]))
            headers = [
                lead[shared:] if shared == len(bare) else lead[self._after_first_token(lead[:shared]) :]
            ]

        ends = self._added_tokens_in(after_last)[:1] or after_last.strip().splitlines()[:1]
        if ends:
            ends += [
                token for token in self._added_tokens_in(after_first)[:1] if after_first.startswith(token)
            ]
            ends += [
                token
                for token, id_ in self.vocabulary.added_tokens.items()
                if id_ in self.vocabulary.stop_ids
            ]
        headers = [self._after_ends(header, ends) for header in headers]
        return Markers(tuple(header for header in headers if header.strip()), tuple(dict.fromkeys(ends)))

    @cached_property
    def _end_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.markers.ends)))

    def _tool_closers(self) -> list[str]:
        try:
            tail = self.render(_TOOL_PROBE, {}, True).partition("Probe2")[2]
        except RowFault:  # the template knows no tools
            return []
        return self._added_tokens_in(tail)[-1:] or re.findall(r"\[/\w+\]", tail)[-1:]

    def _added_tokens_in(self, text: str) -> list[str]:
        found = [token for token in self.vocabulary.added_tokens if token in text]
        return sorted(found, key=lambda token: (text.index(token), -len(token)))

    def _after_first_token(self, text: str) -> int:
        return next((text.index(token) + len(token) for token in self._added_tokens_in(text)), 0)

    @staticmethod
    def _after_ends(header: str, ends: list[str]) -> str:
        for end in ends:
            header = header.rpartition(end)[2]
        return header

    @cached_property
    def _templates(self) -> dict[str, str]:
        import jinja2

        found = self.text or self.vocabulary.tokenizer.chat_template
        templates = found if isinstance(found, dict) else {"default": found}
        if not templates.get("default"):
            raise NemoLiteError(
                f"The rows are conversations, but {self.vocabulary.source.name} has no chat template. "
                "Set data.chat_template to a Jinja file or to a model that has one."
            )
        for key in self.options:
            if key in _RESERVED or not any(
                re.search(rf"\b{re.escape(key)}\b", t) for t in templates.values()
            ):
                raise NemoLiteError(f"data.chat_template_kwargs.{key} is no option of the chat template.")
        try:
            self.vocabulary.tokenizer.apply_chat_template(
                _PROBE[:1], chat_template=templates["default"], tokenize=False
            )
        except jinja2.TemplateSyntaxError as error:
            key = "data.chat_template" if self.text else "model.path"
            raise NemoLiteError(f"{key}: line {error.lineno} of the chat template: {error.message}") from None
        except Exception:  # it compiled; a real row will show what else it needs
            pass
        return {name: _with_date(template, self.date) for name, template in templates.items()}


def dropped_parts(
    trained: list[Message], messages: list[Message], options: Options, text: str
) -> set[Finding]:
    """What the row holds, but the template did not write into `text`."""
    found = set()
    for message in trained:
        inline = message.get("content", "").rpartition("</think>")[0].rpartition("<think>")[2]
        reasoning = message.get("reasoning_content", inline)
        if reasoning.strip() not in text:
            found.add(Finding.REASONING_DROPPED)
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    for tool in [*(options.get("tools") or ()), *calls]:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and str(function.get("name", "")) not in text:
            found.add(Finding.TOOLS_DROPPED)
    return found


def _deface(value: Any, markers: list[str]) -> Any:
    """Spoil the markers in every string, and keep each string's length."""
    if isinstance(value, str):
        for marker in markers:
            value = value.replace(marker, "~" + marker[1:])
    elif isinstance(value, list):
        return [_deface(item, markers) for item in value]
    elif isinstance(value, dict):
        return {
            _deface(key, markers): item if key == "role" else _deface(item, markers)
            for key, item in value.items()
        }
    return value


def _with_date(template: str, date: datetime.date) -> str:
    """Shadow `strftime_now` with a macro, as transformers lets no function into a template."""
    if "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall(r"%-?[aAbBcdDeFGhHIjmMpRSTuUVwWxXyYzZ]", template)))
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template
