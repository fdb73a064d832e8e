"""Render a conversation with the chat template, and find the assistant's turns in the text."""

import datetime
import json
import re
from functools import cached_property
from itertools import pairwise
from typing import Any

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.tokens.markers import TOOL_PROBE, Markers, Segment, find_markers
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.values import RowFault
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import read_chat_template
from nemo_lite.support.errors import NemoLiteError

Options = dict[str, Any]  # A row's tools and chat_template_kwargs.

# These are arguments of `apply_chat_template`, so they cannot be passed on as variables of the template.
_RESERVED = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations"),
    *("max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
    *("sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "truncation"),
}


class ChatTemplate:
    def __init__(
        self, tokenizer: TextTokenizer, text: str | None, options: Options, date: datetime.date
    ) -> None:
        """`text` replaces the tokenizer's own template, and `date` is the day that the template sees."""
        self.tokenizer, self.text, self.options, self.date = tokenizer, text, options, date

    @classmethod
    def of(cls, source: ModelSource, data: DataSettings, date: datetime.date) -> "ChatTemplate":
        text = read_chat_template(data.chat_template, source) if data.chat_template else None
        return cls(TextTokenizer(source), text, data.chat_template_kwargs, date)

    def prompt_ids(self, prompt: Any, options: Options) -> list[int]:
        """The tokens that a server would send for a text, a conversation or a list of ids."""
        if is_conversation(prompt):
            return self.tokenizer.encode(self.render(prompt, options, generation_prompt=True)).ids
        return self.tokenizer.plain_ids(prompt) if isinstance(prompt, str) else prompt

    def render(self, messages: list[Message], options: Options, generation_prompt: bool = False) -> str:
        return self._apply(self._adapted(messages), options, generation_prompt)

    def render_closed(self, messages: list[Message], options: Options) -> str:
        """The rendering in which the last answer has its end marker too."""
        return self.render(messages, options) + self._missing_end(messages)

    def _missing_end(self, messages: list[Message]) -> str:
        """The marker that ends the last answer, if the template writes it only when another turn follows."""
        markers = self.markers
        if not markers.ends_open_next_turn or messages[-1]["role"] != "assistant":
            return ""
        return markers.call_end if markers.call_end and "tool_calls" in messages[-1] else markers.ends[0]

    def segments(
        self,
        messages: list[Message],
        options: Options,
        text: str,
        trained: list[int],
        after: int | None = None,
    ) -> list[Segment]:
        """Where the `trained` messages are in `text`, which comes from `render_closed`.

        Give `after` if they are all that follows that position. The earlier turns then need not be matched.
        """
        markers = self.markers
        if not markers.ends or not markers.header:
            raise RowFault(
                "the chat template marks no start or no end of an assistant's turn. Choose another "
                "with data.chat_template, or give the row as plain text."
            )
        # A marker that was typed inside a message must open or close nothing. So the search runs on a second
        # rendering of the same length, in which such markers are masked.
        inputs = [self._adapted(messages), self.options | options]
        masked = markers.mask(inputs)
        searched = text if masked == inputs else self._apply(*masked) + self._missing_end(messages)
        segments = markers.segments_in(searched)
        if after is None:
            found = _trained_segments(segments, messages, set(trained), bool(markers.result_end))
        else:
            found = [segment for segment in segments if segment.stop > after]
        if not found or len(searched) != len(text):
            turns = sum(message["role"] == "assistant" for message in messages)
            raise RowFault(
                f"the row has {turns} assistant turns, but the chat template wrote {len(segments)} that open "
                f"with {markers.header!r} and close with {markers.ends[0]!r}. Choose another with "
                "data.chat_template."
            )
        return found

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens at which a model must stop when it is served with this template."""
        added, markers = self.tokenizer.added_tokens, self.markers
        return {added[end] for end in markers.ends if end in added and end != markers.inner_end}

    @cached_property
    def thinking_option(self) -> str | None:
        """The variable that turns thinking on and off, if the template has one."""
        for name in "enable_thinking", "thinking":
            on, off = (self._apply(TOOL_PROBE[:1], {name: value}, True) for value in (True, False))
            if on != off:
                return name
        return None

    def _apply(self, messages: list[Message], options: Options, generation_prompt: bool = False) -> str:
        if reserved := _RESERVED.intersection(options):
            raise RowFault(f"chat_template_kwargs cannot set {min(reserved)}.")
        templates, options = self._templates, self.options | options
        template = templates.get("tool_use" if options.get("tools") else "default") or templates["default"]
        try:
            return self.tokenizer.pretrained.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **options,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            has_calls = any("tool_calls" in message for message in messages)
            raise RowFault(
                f"the chat template fails on this conversation ({error}). If the row is right, "
                f"choose another template with data.chat_template{'=with_tools' * has_calls}."
            ) from None

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """The messages with the keys and types that this template reads."""
        adapted = []
        for message in messages:
            message = {key: value for key, value in message.items() if key != "weight"}
            # gpt-oss reads `thinking`, and refuses it in a message that has both text and calls.
            is_refused = self._reasoning_key == "thinking" and message["content"] and "tool_calls" in message
            if "reasoning_content" in message and not is_refused:
                message[self._reasoning_key] = message["reasoning_content"]
            if "tool_calls" in message and self._wants_argument_strings:
                message = _with_argument_strings(message)
            adapted.append(message)
        return adapted

    @cached_property
    def _reasoning_key(self) -> str:
        for key in "reasoning_content", "thinking", "reasoning":
            if self._writes([TOOL_PROBE[0], TOOL_PROBE[3] | {key: "ProbeThought"}], "ProbeThought"):
                return key
        return "reasoning_content"

    @cached_property
    def _wants_argument_strings(self) -> bool:
        """DeepSeek's templates add the arguments to a string, and others would print them as Python does."""
        question, call = TOOL_PROBE[:2]
        if self._writes([question, call], "value") and not self._writes([question, call], "{'key'"):
            return False
        return self._writes([question, _with_argument_strings(call)], '{"key": "value"}')

    def _writes(self, messages: list[Message], text: str) -> bool:
        try:
            return text in self._apply(messages, {})
        except RowFault:
            return False

    @cached_property
    def markers(self) -> Markers:
        return find_markers(lambda messages, prompt: self.render(messages, {}, prompt), self.tokenizer)

    @cached_property
    def _templates(self) -> dict[str, str]:
        import jinja2

        tokenizer = self.tokenizer.pretrained
        found = self.text or tokenizer.chat_template
        templates = found if isinstance(found, dict) else {"default": found}
        if not templates.get("default"):
            raise NemoLiteError(
                f"The rows are conversations, but {self.tokenizer.source.name} has no chat template. "
                "Set data.chat_template to a Jinja file or to a model that has one."
            )
        for key in self.options:
            if key in _RESERVED or not re.search(rf"\b{re.escape(key)}\b", " ".join(templates.values())):
                raise NemoLiteError(f"data.chat_template_kwargs.{key} is no option of the chat template.")
        try:
            greeting = [{"role": "user", "content": "Hello"}]
            tokenizer.apply_chat_template(greeting, chat_template=templates["default"], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            key = "data.chat_template" if self.text else "model.path"
            raise NemoLiteError(f"{key}: line {error.lineno} of the chat template: {error.message}") from None
        except Exception:  # The template compiles, and may only need something that the greeting lacks.
            pass
        return {name: _with_date(template, self.date) for name, template in templates.items()}


def _with_argument_strings(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        text = getattr(arguments, "text", None) or json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


def _trained_segments(
    segments: list[Segment], messages: list[Message], trained: set[int], spans_results: bool
) -> list[Segment] | None:
    """The segments of the trained messages, or None if they cannot be told from the others.

    A template may write one message as several segments, as gpt-oss does with reasoning, or several
    messages as one. So runs of assistant messages are matched with runs of segments.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(segments) == len(turns):
        return [segment for segment, turn in zip(segments, turns, strict=True) if turn in trained]
    within_run = ("assistant", "tool") if spans_results else ("assistant",)
    turn_runs = _runs(turns, [turn > 0 and messages[turn - 1]["role"] in within_run for turn in turns])
    segment_runs = _runs(segments, [segment.continues for segment in segments])
    if len(turn_runs) != len(segment_runs):
        return None
    found = []
    for turn_run, segment_run in zip(turn_runs, segment_runs, strict=True):
        if trained.issuperset(turn_run):
            found += segment_run
        elif not trained.isdisjoint(turn_run):
            # Tools' results lie between the messages of this run. So a segment that directly follows
            # another belongs to the same message.
            touches = [False] + [second.start == first.stop for first, second in pairwise(segment_run)]
            if len(groups := _runs(segment_run, touches)) != len(turn_run):
                return None
            for turn, group in zip(turn_run, groups, strict=True):
                if turn in trained:
                    found += group
    return found


def _runs[T](items: list[T], continues: list[bool]) -> list[list[T]]:
    runs: list[list[T]] = []
    for item, joins in zip(items, continues, strict=True):
        if runs and joins:
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs


def _with_date(template: str, date: datetime.date) -> str:
    """Shadow `strftime_now` with a macro, as transformers lets no function into a template."""
    if "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall(r"%-?[aAbBcdDeFGhHIjmMpRSTuUVwWxXyYzZ]", template)))
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template
