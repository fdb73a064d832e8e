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

Span = tuple[int, int]
Render = Callable[[list[Message], bool], str]  # the flag asks for the generation prompt

_PROBE = [{"role": role, "content": f"Probe{index}"} for index, role in enumerate(["user", "assistant"] * 2)]
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {}}}
_TOOL_PROBE: list[Message] = [
    _PROBE[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Probe2", "tool_call_id": "probecall", "name": "probe"},
]


@dataclass(frozen=True)
class Markers:
    # The usual one comes first in each. Both are empty if only white space sets the turns apart.
    headers: tuple[str, ...]
    ends: tuple[str, ...]

    def turns_in(self, text: str) -> list[Span]:
        """Each end marker closes a turn that runs from the last header since the end marker before."""
        spans, start = [], 0
        for end in self._end_pattern.finditer(text):
            found = [(text.rfind(header, start, end.start()), header) for header in self.headers]
            if starts := [index + len(header) for index, header in found if index >= 0]:
                spans.append((max(starts), end.end()))
            start = end.end()
        return spans

    def mask(self, value: Any) -> Any:
        """Overwrite the first character of the markers in every string of `value`."""
        if isinstance(value, str):
            for marker in map(str.strip, self.headers + self.ends):
                value = value.replace(marker, "~" + marker[1:])
        elif isinstance(value, list):
            return [self.mask(item) for item in value]
        elif isinstance(value, dict):
            return {self.mask(key): item if key == "role" else self.mask(item) for key, item in value.items()}
        return value

    @cached_property
    def _end_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.ends)))


def find_markers(render: Render, tokenizer: TextTokenizer) -> Markers:
    whole = render(_PROBE, False)
    pieces = re.split(r"Probe\d", whole)
    if re.findall(r"Probe(\d)", whole)[-3:] != ["1", "2", "3"]:
        raise NemoLiteError("The chat template does not write the messages in order. See data.chat_template.")
    before_first, after_first, before_last, after_last = pieces[-4:]

    ends = _tokens_in(after_last, tokenizer)[:1] or after_last.strip().splitlines()[:1]
    if ends:  # an earlier turn or a tool call may end in another token
        after_call = _tail(render, _TOOL_PROBE[:2], "probe").rstrip()
        for token, id_ in tokenizer.added_tokens.items():
            if after_first.startswith(token) or after_call.endswith(token) or id_ in tokenizer.stop_ids:
                ends.append(token)

    def header_in(*leads: str) -> str:
        lead = reduce(lambda first, second: first[: shared_length(first, second)], leads)
        return reduce(lambda text, end: text.rpartition(end)[2], ends, lead)

    bare, prompted = (render(_PROBE[:1], flag).rpartition("Probe0")[2] for flag in (False, True))
    if bare != prompted:
        # What the generation prompt adds, less what real turns lack, such as an opened think block.
        leads = [lead.removeprefix(bare) for lead in (prompted, before_first, before_last)]
        headers = [header_in(*leads)]
    elif header_in(bare).strip():
        # Llama 2 and Mistral have no header: the answer follows what closes a user's or a tool's turn.
        after_result = _tail(render, _TOOL_PROBE, "Probe2")
        closers = _tokens_in(after_result, tokenizer) or re.findall(r"\[/\w+\]", after_result)
        headers = [header_in(bare, before_first, before_last), *closers[-1:]]
    else:  # the template has headers, but no generation prompt
        headers = [header_in(before_first, before_last)]
    return Markers(tuple(header.lstrip() for header in headers if header.strip()), tuple(dict.fromkeys(ends)))


def _tail(render: Render, messages: list[Message], word: str) -> str:
    try:
        return render(messages, False).partition(word)[2]
    except RowFault:  # the template knows no tools
        return ""


def _tokens_in(text: str, tokenizer: TextTokenizer) -> list[str]:
    found = [token for token in tokenizer.added_tokens if token in text]
    return sorted(found, key=lambda token: (text.index(token), -len(token)))
