"""The tokens that releases before 0.2 made of a conversation.

Nothing trains on them. Those releases' checkpoints know their rows only by a hash of these tokens, so making
them again is the one way to tell a correction from a changed file.
"""

from collections.abc import Iterable

import numpy as np

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.rows.columns import Columns
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.fields import Row
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer, Marked, Span, marked
from nemo_lite.data.tokens.markers import TOOL_PROBE


class ReleasedConversationTokenizer(ConversationTokenizer):
    """Tokenization version 2: the targets were looked for in the rendering of the whole conversation."""

    def with_targets(self, messages: list[Message], options: Options, start: int | None) -> list[Marked]:
        if not (trained := list(self._trained_turns(messages, options, start or 0))):
            return [self.whole(messages, options)]
        template, markers = self.template, self.template.markers
        text = template.render_closed(messages, options)
        last_end, end = max(((text.rfind(end), end) for end in markers.ends), default=(-1, ""))
        opens_next = last_end >= 0 and markers.header and text.rstrip().endswith(markers.header.rstrip())
        stop = last_end + len(end) if opens_next else len(text)
        if start and start == len(messages) - 1:
            ids, weights = marked(self.tokenizer.encode(text), [(0, stop, 1)])
            return [(ids, np.maximum(weights, not opens_next))]
        spans: list[Span] = []
        own_header_at = None
        for segment in template.segments(messages, options, text, trained):
            header = segment.start - len(markers.header)
            spans.append((header if header == own_header_at else segment.start, segment.stop, 1))
            own_header_at = segment.stop if segment.end == markers.inner_end else None
        if start is not None and trained[-1] == len(messages) - 1:
            spans[-1] = spans[-1][0], stop, 1
        return [marked(self.tokenizer.encode(text), spans)]


def can_be_made_again(rows: Iterable[Row], data: DataSettings, template: ChatTemplate, version: int) -> bool:
    """Whether the class above gives the tokens that `version` made. Some rows were also read otherwise."""
    columns, has_chats = Columns(data.columns), False
    for row in rows:
        # A row's own fields could win over a renamed one, and a merged cell counted in its first row only.
        if row.lacks_answer or columns.has_competing_form(row.original) or ".xlsx" in row.place.lower():
            return False
        if version == 1 and not _is_plain(row, template):
            return False
        has_chats |= any(map(is_conversation, row.fields.values()))
    return version > 1 or not has_chats or _has_plain_ends(template)


def _is_plain(row: Row, template: ChatTemplate) -> bool:
    """Version 2 changed how other trainers' keys, calls, reasoning and typed special tokens are read."""
    for name, value in row.fields.items():
        if isinstance(value, str) and any(token in value for token in template.tokenizer.added_tokens):
            return False
        if is_conversation(value):
            has_more = any(message.keys() - {"role", "content", "weight"} for message in value)
            if has_more or row.original.get(name, value) != value:
                return False
    return row.fields.keys().isdisjoint(("tools", "chat_template_kwargs"))


def _has_plain_ends(template: ChatTemplate) -> bool:
    """Version 2 also changed the targets of turns that end in anything but one marker."""
    question, answer, markers = TOOL_PROBE[0], TOOL_PROBE[3], template.markers
    tail = template.render([question, answer], {}).rpartition(answer["content"])[2]
    return tail.strip() in markers.ends[:1] and not markers.inner_end
