"""The tokens that releases before 0.2 made of a conversation.

Nothing trains on them. Those releases' checkpoints know their rows only by a hash of these tokens, so making
them again is the one way to tell a correction from a changed file.
"""

from collections.abc import Iterable

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.rows.columns import CONTENT_FIELDS, Columns
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.fields import Row
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer, Marked, marked


class ReleasedConversationTokenizer(ConversationTokenizer):
    """Tokenization version 2: the targets were looked for in the rendering of the whole conversation."""

    def with_targets(self, messages: list[Message], options: Options, start: int | None) -> list[Marked]:
        if not (trained := list(self._trained_turns(messages, options, start or 0))):
            return [self.whole(messages, options)]
        template, markers = self.template, self.template.markers
        text = template.render(messages, options) + template.closing(messages)
        last_end, end = max(((text.rfind(end), end) for end in markers.ends), default=(-1, ""))
        opens_next = last_end >= 0 and markers.header and text.rstrip().endswith(markers.header.rstrip())
        stop = last_end + len(end) if opens_next else len(text)
        if start and start == len(messages) - 1:
            ids, is_target = marked(self.tokenizer.encode(text), [(0, stop)])
            return [(ids, is_target | (not opens_next))]
        spans, own_header_at = [], None
        for segment in template.segments(messages, options, text, trained):
            header = segment.start - len(markers.header)
            spans.append((header if header == own_header_at else segment.start, segment.stop))
            own_header_at = segment.stop if segment.end == markers.inner_end else None
        if start is not None and trained[-1] == len(messages) - 1:
            spans[-1] = spans[-1][0], stop
        return [marked(self.tokenizer.encode(text), spans)]


def can_be_made_again(rows: Iterable[Row], data: DataSettings, template: ChatTemplate, version: int) -> bool:
    """Whether the class above gives the tokens that `version` made. Some rows were also read otherwise."""
    columns = Columns(data.columns)
    for row in rows:
        own = Columns({}).pick({name: 1 for name in row.original if not columns.renames_column(name)})
        has_rival = columns.renames and own.keys() & {*CONTENT_FIELDS, "completion", "response"}
        if has_rival or ".xlsx" in row.place.lower() or (version == 1 and not _is_plain(row, template)):
            return False
    return True


def _is_plain(row: Row, template: ChatTemplate) -> bool:
    """Version 2 changed how other trainers' keys, calls, typed special tokens and unusual turns are read."""
    tokenizer = template.tokenizer
    for name, value in row.fields.items():
        if isinstance(value, str) and any(token in value for token in tokenizer.added_tokens):
            return False
        if is_conversation(value):
            is_as_written = row.original.get(name, value if name not in row.original else None) == value
            if not is_as_written or any(message.keys() - {"role", "content", "weight"} for message in value):
                return False
            if len(set(template.stop_ids) - tokenizer.stop_ids) > 1 or template.markers.inner_end:
                return False
    return row.fields.keys().isdisjoint(("tools", "chat_template_kwargs", "input_ids"))
