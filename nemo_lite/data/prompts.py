"""A row as a prompt to generate from, and the answer that it holds out."""

import datetime
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, takewhile
from typing import Any

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.replies import ReplyParser
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.fields import Row
from nemo_lite.data.rows.token_rows import IGNORED
from nemo_lite.data.tokens import shapes
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.length_limit import context_of, resolve_max_length
from nemo_lite.data.tokens.markers import TOOL_PROBE
from nemo_lite.data.tokens.turns import served_turn
from nemo_lite.data.values import RowFault, truth
from nemo_lite.hf.source import ModelSource

_TAG = re.compile(r"<[^<>]+>|\[[^][]+\]")
_PROMPT_TAIL = 32  # This many tokens hold the tag that opens a thought, even if each is one byte.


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
    """Turns prompts into the tokens that training would give them, and replies into text and messages."""

    def __init__(self, source: ModelSource, data: DataSettings, date: datetime.date) -> None:
        self.template = ChatTemplate.of(source, data, date)
        self.tokenizer = self.template.tokenizer
        self.max_length = resolve_max_length(data, source)
        self.context = context_of(data, source)

    def encode(self, prompt: Any, options: Options) -> list[int]:
        return self.tokenizer.to_array(self.template.prompt_ids(prompt, options)).tolist()

    def stop_ids(self, has_conversations: bool) -> list[int]:
        """The model's own end tokens, and those that end a turn in the chat template."""
        return sorted(self.tokenizer.stop_ids | (self.template.stop_ids if has_conversations else set()))

    def decode(self, reply: list[int], continues: list[int] | None = None) -> str:
        """For plain text, pass the prompt as `continues`. Decoded alone, a reply may lose its first space."""
        before = (continues or [])[-8:]
        opening, whole = (
            self.tokenizer.backend.decode(ids, skip_special_tokens=False) for ids in (before, before + reply)
        )
        return whole.removeprefix(opening) if whole.startswith(opening) else self.decode(reply)

    def message(self, text: str, prompt: list[int], tools: Any = None) -> Message:
        """The reply to a conversation, without the template's markup."""
        for end in self.template.markers.ends[:1]:  # A marker of several tokens does not stop a model.
            text = text.partition(end)[0]
        return self.parser.parse(text, self.decode(prompt[-_PROMPT_TAIL:]), tools)

    def answer(self, question: Question, parser: ReplyParser | None = None) -> Message | None:
        """The held-out answer, in the form that a correct reply would be parsed into. None if it is empty."""
        answer = question.answer
        if isinstance(answer, list):
            answer = self._text_of(answer)
        text = answer["content"] if isinstance(answer, dict) else answer or ""
        message: Message = {"content": text.rstrip().removesuffix(self.tokenizer.pretrained.eos_token or "")}
        if isinstance(answer, dict):
            parser = parser or self.parser
            message = parser.parse(message["content"])
            if calls := answer.get("tool_calls"):
                # A template may lose the arguments' types or move the text. A correct reply would too.
                written = self._written(question.prompt, message | {"tool_calls": calls}, question.options)
                if calls[0]["function"]["name"] in written:
                    return parser.parse(written, tools=question.options.get("tools"))
                message["tool_calls"] = calls
        return message if has_answer(message) else None

    def reward_columns(self, row: Row, question: Question) -> dict[str, Any]:
        """The row's columns, as a reward function gets them. `solution` is the answer that it holds out.

        That is its text, or the whole message if it calls a tool.
        """
        solution = question.answer
        if isinstance(solution, list):
            solution = self._text_of(solution)
        elif isinstance(solution, dict):
            solution = self.answer(question) if solution.get("tool_calls") else solution["content"]
        is_undesirable = "input_ids" not in row.fields and truth(row.fields.get("label")) is False
        columns = {
            name: value for name, value in row.original.items() if name not in ("prompt", "completion")
        }
        return {"solution": None if is_undesirable else solution} | columns

    def for_rewards(self, tokens: list[int], message: Message | None, has_tools: bool) -> Any:
        """A reply as TRL hands it to a reward function. `message` is its parsed form, if it is a chat's.

        TRL parses only where tools or the tokenizer ask for it, so its users look for <think> in the content.
        """
        text = self.tokenizer.backend.decode(tokens, skip_special_tokens=True)
        if message is None:
            return text
        has_grammar = self.parser.has_parts or getattr(self.tokenizer.pretrained, "response_template", None)
        is_parsed = has_tools or has_grammar or "tool_calls" in message
        return message if is_parsed else {"role": "assistant", "content": text}

    def _text_of(self, answer: list[int]) -> str:
        return self.decode(list(takewhile(lambda id_: id_ not in self.tokenizer.stop_ids, answer)))

    @cached_property
    def parser(self) -> ReplyParser:
        """Made-up turns are rendered, as a template may build its tags from pieces or have unknown ones."""
        question, call = TOOL_PROBE[:2]
        thinking = {"role": "assistant", "content": "ProbeAnswer", "reasoning_content": "ProbeThought"}
        calling, answering = (self._written([question], turn, {}) for turn in (call, thinking))
        own_thought = None
        with suppress(RowFault):
            before, _, after = self.template.render([question, thinking], {}).partition("ProbeThought")
            if (opening := _TAG.findall(before)) and (closing := _TAG.findall(after.split("ProbeAnswer")[0])):
                own_thought = opening[-1], closing[0]
        source = str(self.template.text or self.tokenizer.pretrained.chat_template)
        return ReplyParser.of(source, calling + answering, own_thought)

    def _written(self, prompt: Any, answer: Message, options: Options) -> str:
        """The answer's turn without its end. It is empty if the template cannot write it."""
        with suppress(RowFault):
            turn = served_turn(self.template, [*prompt, answer], len(prompt), options)
            return turn.reply.removesuffix(turn.end)
        return ""


def has_answer(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def is_exact_match(reply: Message, answer: Message) -> bool:
    """Reasoning does not count, nor does the order of a call's arguments."""

    def compared_part(message: Message) -> str:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        return json.dumps([message["content"].strip(), functions], sort_keys=True)

    return compared_part(reply) == compared_part(answer)
