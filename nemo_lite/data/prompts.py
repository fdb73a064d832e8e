"""A row as a prompt to generate from, and the answer that it holds out."""

import datetime
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import Any

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.token_rows import IGNORED
from nemo_lite.data.tokens import shapes
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.length_limit import NO_LIMIT, resolve_max_length
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.values import RowFault
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import read_chat_template


@dataclass(frozen=True)
class Question:
    prompt: shapes.Part
    answer: Any  # Text, token ids or one message. It is None if the row has no answer.
    options: Options  # The row's tools and chat_template_kwargs.

    @classmethod
    def of(cls, fields: shapes.Fields) -> "Question":
        """A pair's answer is its chosen one. Of a conversation, only the last answer is held out."""
        options = shapes.template_options(fields)
        answered = shapes.read_pair(fields) if shapes.is_pair(fields) else shapes.read_completion(fields)
        prompt: Any
        if answered is None and "messages" not in fields and "input_ids" in fields:
            return cls(*_split_at_last_targets(fields["input_ids"], fields.get("label")), options)
        if answered is None:
            prompt = next((fields[name] for name in ("messages", "prompt", "text") if name in fields), None)
        elif is_conversation(answered[1][0]):
            prompt = [*answered[0], *answered[1][0]]
        else:
            return cls(answered[0], answered[1][0], options)
        if prompt is None:
            raise RowFault("there is no prompt. The row needs messages, prompt, query, text or input_ids")
        if is_conversation(prompt) and prompt[-1]["role"] == "assistant":
            if len(prompt) == 1:
                raise RowFault("the conversation has only an answer, and nothing to prompt it with")
            return cls(prompt[:-1], prompt[-1], options)
        return cls(prompt, None, options)


def _split_at_last_targets(ids: list[int], labels: Any) -> tuple[list[int], list[int] | None]:
    """The last run of labels that are not -100 is the answer, if some prompt comes before it."""
    is_target = [label != IGNORED for label in labels] if isinstance(labels, list) else []
    starts = [place for place in range(1, len(is_target)) if is_target[place] and not is_target[place - 1]]
    if not starts:
        return ids, None
    return ids[: starts[-1]], list(compress(ids[starts[-1] :], is_target[starts[-1] :]))


class Prompter:
    """Turns prompts into the tokens that training would give them, and replies back into text."""

    def __init__(self, source: ModelSource, data: DataSettings, date: datetime.date) -> None:
        self.tokenizer = TextTokenizer(source)
        text = read_chat_template(data.chat_template) if data.chat_template else None
        self.template = ChatTemplate(self.tokenizer, text, data.chat_template_kwargs, date)
        self.max_length = resolve_max_length(data, source)
        self.context = max(source.context_length or NO_LIMIT, self.max_length)

    def encode(self, prompt: Any, options: Options) -> list[int]:
        if isinstance(prompt, str):
            ids = self.tokenizer.plain_ids(prompt)
        elif is_conversation(prompt):
            ids = self.tokenizer.encode(self.template.render(prompt, options, generation_prompt=True)).ids
        else:
            ids = prompt
        return self.tokenizer.to_array(ids).tolist()

    def stop_ids(self, has_conversations: bool) -> list[int]:
        """The model's own end tokens, and those that end a turn in the chat template."""
        return sorted(self.tokenizer.stop_ids | (self.template.stop_ids if has_conversations else set()))

    def decode(self, reply: list[int], continues: list[int] | None = None) -> str:
        """Give the prompt of plain text as `continues`: alone, a reply may lose the space that opens it."""
        before = (continues or [])[-8:]
        opening, whole = (
            self.tokenizer.backend.decode(ids, skip_special_tokens=False) for ids in (before, before + reply)
        )
        return whole.removeprefix(opening) if whole.startswith(opening) else self.decode(reply)

    def answer_text(self, question: Question) -> str | None:
        """The held-out answer, as a model that knows it would write it. An empty cell is no answer."""
        answer = question.answer
        if isinstance(answer, dict):
            answer = self._written_call(question, answer) if answer.get("tool_calls") else answer["content"]
        elif isinstance(answer, list):
            answer = self.decode(list(takewhile(lambda id_: id_ not in self.tokenizer.stop_ids, answer)))
        return (answer or "").rstrip().removesuffix(self.tokenizer.pretrained.eos_token or "") or None

    def _written_call(self, question: Question, answer: Message) -> str:
        messages: list[Any] = [*question.prompt, answer]
        text = self.template.render(messages, question.options) + self.template.closing(messages)
        segments = self.template.segments(messages, question.options, text, [len(messages) - 1])
        return text[segments[0].start : segments[-1].stop].removesuffix(segments[-1].end)


def is_exact_match(reply: str, answer: str) -> bool:
    return reply.strip() == answer.strip()
