"""What opens and what closes an assistant's turn in a chat template's text.

Templates seldom mark those turns, and a shorter conversation need not be a prefix of a longer one. So a
made-up conversation shows the markers, and the text of a real one is searched for them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from nemo_lite.data.rows.conversations import Message
from nemo_lite.data.tokens.shapes import shared_length
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.values import RowFault
from nemo_lite.support.errors import NemoLiteError

Render = Callable[[list[Message], bool], str]  # The flag asks for the generation prompt.

_PROBE = [{"role": role, "content": f"Probe{index}"} for index, role in enumerate(["user", "assistant"] * 2)]
_THOUGHT_PROBE = [_PROBE[0], _PROBE[1] | {"reasoning_content": "Thought"}]
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
TOOL_PROBE: list[Message] = [
    _PROBE[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Probe2", "tool_call_id": "probecall", "name": "probe"},
    _PROBE[3],
]


@dataclass(frozen=True)
class Segment:
    """Text that the assistant writes in one go: from after a header through an end marker."""

    start: int
    stop: int
    end: str  # The marker that closes it.
    continues: bool  # Whether only tools' results, or nothing, lie between it and the segment before.


@dataclass(frozen=True)
class Markers:
    header: str  # What opens an assistant's turn. It is empty if only white space sets the turns apart.
    ends: tuple[str, ...]  # The markers that close a turn, starting with that of the last answer.
    no_reasoning: str = ""  # It follows the header in the generation prompt and in turns without reasoning.
    call_end: str = ""  # It closes a turn of tool calls, if that differs from other turns.
    # This end never stops a served model. gpt-oss, for one, also writes its <|end|> after reasoning.
    inner_end: str = ""
    # Some templates write no header after a tool's result: the assistant goes on after this marker.
    result_end: str = ""
    user_header: str = ""
    # In GLM's templates the next role's marker ends a turn, so nothing follows the last one.
    ends_open_next_turn: bool = False
    # In Llama 2's and Mistral's, the "header" is what closes a user's turn, so only the last one counts.
    header_closes_prompt: bool = False

    def segments_in(self, text: str) -> list[Segment]:
        segments: list[Segment] = []
        start = 0
        for end in self._end_pattern.finditer(text):
            before = text[start : end.start()]
            follows_segment = bool(segments) and segments[-1].stop == start
            find = before.rfind if self.header_closes_prompt else before.find
            if (index := find(self.header)) >= 0:
                continues = follows_segment and not before[:index].strip()
                written = before[index + len(self.header) :].removeprefix(self.no_reasoning)
                segments.append(Segment(end.start() - len(written), end.end(), end[0], continues))
            elif self.result_end and self.user_header not in before:
                _, result_end, written = before.rpartition(self.result_end)
                if written.strip() and (result_end or follows_segment):
                    segments.append(Segment(end.start() - len(written), end.end(), end[0], True))
            start = end.end()
        return segments

    def mask(self, value: Any) -> Any:
        """Disguise the markers in every string of `value`, by overwriting their first character."""
        if isinstance(value, str):
            for marker in self._all:
                value = value.replace(marker, "~" + marker[1:])
        elif isinstance(value, list):
            return [self.mask(item) for item in value]
        elif isinstance(value, dict):
            return {self.mask(key): item if key == "role" else self.mask(item) for key, item in value.items()}
        return value

    @cached_property
    def _all(self) -> list[str]:
        others = (self.result_end, self.user_header) if self.result_end else ()
        return [marker.strip() for marker in (self.header, *self.ends, *others) if marker.strip()]

    @cached_property
    def _end_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.ends)))


def find_markers(render: Render, tokenizer: TextTokenizer) -> Markers:
    whole = render(_PROBE, False)
    if re.findall(r"Probe(\d)", whole)[-3:] != ["1", "2", "3"]:
        raise NemoLiteError("The chat template does not write the messages in order. See data.chat_template.")
    before_first, after_first, before_last, after_last = re.split(r"Probe\d", whole)[-4:]
    ends_open_next_turn = not after_last.strip() and bool(_token_at_start(after_first, tokenizer))
    if ends_open_next_turn:
        (end, call_end, inner_end), earlier_end = _role_markers(render, after_first, tokenizer), ""
    else:
        end, call_end, earlier_end = _end_markers(render, after_first, after_last, tokenizer)
        after_reasoning = _tail(render, _THOUGHT_PROBE, "Thought").partition("Probe1")[0]
        inner_end = earlier_end if earlier_end in after_reasoning else ""
    stop_tokens = [token for token, id_ in tokenizer.added_tokens.items() if id_ in tokenizer.stop_ids]
    distinct_ends = dict.fromkeys([end, call_end, earlier_end, inner_end, *stop_tokens])
    ends = tuple(filter(None, distinct_ends)) if end else ()

    def header_in(*leads: str) -> str:
        """What these texts before an answer all start with, from after the last end marker."""
        lead = reduce(lambda first, second: first[: shared_length(first, second)], leads)
        # <think> and </think> share their first character, which is no part of the header.
        return reduce(lambda text, end: text.rpartition(end)[2], ends, lead).lstrip().removesuffix("<")

    bare, prompted = (render(_PROBE[:1], flag).rpartition("Probe0")[2] for flag in (False, True))
    header_closes_prompt = bare == prompted and bool(header_in(bare))
    if bare != prompted:
        # The header is what the generation prompt adds, without what finished turns lack, such as <think>.
        header = header_in(*(lead.removeprefix(bare) for lead in (prompted, before_first, before_last)))
    elif header_closes_prompt:
        header = header_in(bare, before_first, before_last)
    else:  # The template has headers, but no generation prompt.
        header = header_in(before_first, before_last)

    no_reasoning = ""
    before_thought, thought, _ = _tail(render, _THOUGHT_PROBE, "Probe0").partition("Thought")
    if thought and header not in before_thought:
        lead = before_thought if bare == prompted else before_thought.removeprefix(bare)
        whole_header, header = header, header_in(header, header_in(lead))
        no_reasoning = whole_header.removeprefix(header)

    result_end = ""
    if header not in _tail(render, TOOL_PROBE, "Probe2"):
        after_result = _tail(render, TOOL_PROBE[:3], "Probe2")
        closers = _tokens_in(after_result, tokenizer) or re.findall(r"\[/\w+\]", after_result)
        result_end = closers[-1] if closers else ""
    user_header = header_in(after_first).strip() or header
    return Markers(
        header=header,
        ends=ends,
        no_reasoning=no_reasoning,
        call_end=call_end,
        inner_end=inner_end,
        result_end=result_end,
        user_header=user_header,
        ends_open_next_turn=ends_open_next_turn,
        header_closes_prompt=header_closes_prompt,
    )


def _end_markers(
    render: Render, after_first: str, after_last: str, tokenizer: TextTokenizer
) -> tuple[str, str, str]:
    """What closes the last answer, a tool call, and an earlier answer."""
    tokens = _tokens_in(after_last, tokenizer) or after_last.strip().splitlines()[:1] or [""]
    # If every turn closes with the same several tokens, it runs through the last. Otherwise the tokens
    # after the first belong to the conversation's end, or open another turn.
    if after_first.startswith(after_last.rstrip()):
        end, earlier = tokens[-1], ""
    else:
        end, earlier = tokens[0], _token_at_start(after_first, tokenizer)
    after_call = _tail(render, TOOL_PROBE[:2], "probe").rstrip()
    call_end = max(
        (token for token in tokenizer.added_tokens if after_call.endswith(token)), key=len, default=""
    )
    # A token that ends every conversation, such as an EOS after the last turn's end, is not the call's own.
    return end, "" if call_end in after_last else call_end, "" if earlier == end else earlier


def _role_markers(render: Render, after_first: str, tokenizer: TextTokenizer) -> tuple[str, str, str]:
    """What opens the turn of a user, of a tool, and of a system message after the first."""
    call, with_result = (_tail(render, TOOL_PROBE[:count], "Probe0") for count in (2, 3))
    after_system = _tail(render, [*_PROBE[:2], {"role": "system", "content": "Probe2"}], "Probe1")
    texts = after_first, with_result.removeprefix(call), after_system
    user, tool, system = (_token_at_start(text, tokenizer) for text in texts)
    return user, tool, "" if system in (user, tool) else system


def _tail(render: Render, messages: list[Message], word: str) -> str:
    """What the template writes after `word`."""
    try:
        return render(messages, False).partition(word)[2]
    except RowFault:  # The template does not know such a conversation.
        return ""


def _token_at_start(text: str, tokenizer: TextTokenizer) -> str:
    return next((token for token in _tokens_in(text, tokenizer) if text.startswith(token)), "")


def _tokens_in(text: str, tokenizer: TextTokenizer) -> list[str]:
    found = [token for token in tokenizer.added_tokens if token in text]
    return sorted(found, key=lambda token: (text.index(token), -len(token)))
