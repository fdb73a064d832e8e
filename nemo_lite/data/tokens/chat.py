"""Render a conversation with the chat template, and find the assistant's turns in the text."""

import datetime
import re
from collections import Counter
from functools import cached_property
from typing import Any

from nemo_lite.data.rows.conversations import SYSTEM_ROLES, Message
from nemo_lite.data.tokens.markers import Markers, Span, find_markers
from nemo_lite.data.tokens.report import Finding
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.values import RowFault
from nemo_lite.support.errors import NemoLiteError

Options = dict[str, Any]  # a row's tools and chat_template_kwargs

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
        self.tokenizer, self.text, self.options, self.date = tokenizer, text, options, date

    def render(self, messages: list[Message], options: Options, generation_prompt: bool = False) -> str:
        if reserved := _RESERVED.intersection(options):
            raise RowFault(f"chat_template_kwargs cannot set {min(reserved)}.")
        templates, options = self._templates, self.options | options
        template = templates.get("tool_use" if options.get("tools") else "default") or templates["default"]
        messages = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
        try:
            return self.tokenizer.pretrained.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **options,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RowFault(f"the chat template fails on this conversation ({error}).") from None

    def assistant_spans(self, messages: list[Message], options: Options, text: str) -> list[Span]:
        """Where each assistant message is in `text`: after its header, through its end marker."""
        markers = self.markers
        if not markers.ends or not markers.headers:
            raise RowFault(
                "the chat template marks no start or no end of an assistant's turn. Choose another "
                "with data.chat_template, or give the row as prompt and completion."
            )
        # A marker that was typed inside a message must open or close nothing. So the search runs on a second
        # rendering of the same length, in which such markers are masked.
        inputs = [messages, self.options | options]
        masked = markers.mask(inputs)
        searched = text if masked == inputs else self.render(*masked)
        spans = markers.turns_in(searched)
        turns = sum(message["role"] == "assistant" for message in messages)
        if len(spans) != turns or len(searched) != len(text):
            raise RowFault(
                f"the row has {turns} assistant turns, but the chat template wrote {len(spans)} that open "
                f"with {markers.headers[0]!r} and close with {markers.ends[0]!r}. "
                "Give the row as prompt and completion."
            )
        return spans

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
        except Exception:  # it compiles, and a real row may have what the greeting lacks
            pass
        return {name: _with_date(template, self.date) for name, template in templates.items()}


def dropped_parts(
    trained: list[Message], messages: list[Message], options: Options, text: str
) -> set[Finding]:
    """What the row holds, but the template did not write into `text`."""
    found = set()
    for message in trained:
        inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
        reasoning = message.get("reasoning_content", inline)
        if reasoning.strip() not in text:
            found.add(Finding.REASONING_DROPPED)
    for message in messages:
        if message["role"] in SYSTEM_ROLES and message["content"].strip() not in text:
            found.add(Finding.SYSTEM_DROPPED)
        if message.get("tool_calls") and message["content"].rpartition("</think>")[2].strip() not in text:
            found.add(Finding.TEXT_DROPPED)
    if _drops_tools(messages, options, text):
        found.add(Finding.TOOLS_DROPPED)
    return found


def _drops_tools(messages: list[Message], options: Options, text: str) -> bool:
    """Each schema and each call writes its tool's name once more than the messages themselves do."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    tools = [*(options.get("tools") or ()), *calls]
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    names = Counter(str(each["name"]) for each in functions if isinstance(each, dict) and "name" in each)
    if not names:
        return False
    written = [content for message in messages if (content := message["content"].strip()) in text]
    return any(
        text.count(name) < count + sum(content.count(name) for content in written)
        for name, count in names.items()
    )


def _with_date(template: str, date: datetime.date) -> str:
    """Shadow `strftime_now` with a macro, as transformers lets no function into a template."""
    if "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall(r"%-?[aAbBcdDeFGhHIjmMpRSTuUVwWxXyYzZ]", template)))
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template
