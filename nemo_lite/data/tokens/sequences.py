"""Text, conversations and token ids become sequences with their targets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_lite.data.example import TokenSequence
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.token_rows import targets_of
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.dropped import dropped_parts
from nemo_lite.data.tokens.report import Finding
from nemo_lite.data.tokens.shapes import Part, is_ids, shared_length
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.values import RowFault

Span = tuple[int, int]  # It counts characters.


class SequenceBuilder:
    """Without `needs_targets` (a model with a head) no token is a target, and no turn is looked for."""

    def __init__(
        self, tokenizer: TextTokenizer, template: ChatTemplate, needs_targets: bool, last_turn: bool
    ) -> None:
        self.tokenizer, self.template, self.needs_targets = tokenizer, template, needs_targets
        self.last_turn = last_turn
        # The caller collects and clears these.
        self.findings: set[Finding] = set()
        self.stop_ids: set[int] = set()
        self.rendered_count = 0  # How many conversations went through the template.

    def text(self, text: str) -> TokenSequence:
        """Every token is a target."""
        ids = self.tokenizer.plain_array(self.tokenizer.with_eos(text))
        self.stop_ids.add(int(ids[-1]))
        return self._sequence(ids, np.ones(len(ids), np.bool_))

    def classifier_text(self, text: str) -> TokenSequence:
        ids = self.tokenizer.classifier_ids(text)
        return self._sequence(ids, np.zeros(len(ids), np.bool_))

    def token_ids(self, ids: list[int], labels: Any) -> TokenSequence:
        """Without labels, every token is a target."""
        is_target = [True] * len(ids) if labels is None else targets_of(ids, labels)
        return self._sequence(ids, np.array(is_target, np.bool_))

    def conversation(self, messages: list[Message], options: Options) -> TokenSequence:
        text, encoding, trained = self._render(messages, options, 0)
        spans = self._spans(messages, options, text, trained)
        return self._sequence(encoding.ids, _tokens_within(encoding, spans))

    def answers(self, prompt: Part, answers: list[Part], options: Options) -> tuple[list[TokenSequence], int]:
        """The prompt joined to each answer, and the number of tokens before the answers start."""
        if isinstance(prompt, str):
            prompt_ids = self.tokenizer.plain_ids(prompt)
        elif is_conversation(prompt):
            text = self.template.render(prompt, options, generation_prompt=True)
            prompt_ids = self.tokenizer.encode(text).ids
        else:
            prompt_ids = prompt
        joined = [self._join(prompt, prompt_ids, answer, options) for answer in answers]
        prompt_length = min(shared_length(prompt_ids, ids) for ids, _ in joined)
        sequences = []
        for ids, is_target in joined:
            is_target[:prompt_length] = False
            if self.needs_targets and is_target[:1].any():
                self.findings.add(Finding.FIRST_TOKEN)
            sequences.append(self._sequence(ids, is_target))
        return sequences, prompt_length

    def _join(
        self, prompt: Any, prompt_ids: list[int], answer: Any, options: Options
    ) -> tuple[list[int], NDArray[np.bool_]]:
        """The ids, and the tokens that are targets unless they turn out to be prompt."""
        if is_conversation(answer):
            return self._join_conversation(prompt, prompt_ids, answer, options)
        if is_ids(answer):
            ids = prompt_ids + answer
        elif isinstance(prompt, str):
            ids = self.tokenizer.plain_ids(prompt + self.tokenizer.with_eos(answer))
            self.stop_ids.add(ids[-1])
        else:
            ids = prompt_ids + self.tokenizer.encode(self.tokenizer.with_eos(answer)).ids
            self.stop_ids.add(ids[-1])
        return ids, np.ones(len(ids), np.bool_)

    def _join_conversation(
        self, prompt: list[Message], prompt_ids: list[int], answer: list[Message], options: Options
    ) -> tuple[list[int], NDArray[np.bool_]]:
        messages = prompt + answer
        text, encoding, trained = self._render(messages, options, len(prompt))
        ids = encoding.ids
        if not trained:
            return ids, np.zeros(len(ids), np.bool_)
        markers = self.template.markers
        # The targets run to the end of the text, unless the template has opened another turn there.
        last_end, end = max(((text.rfind(end), end) for end in markers.ends), default=(-1, ""))
        after_end = text[last_end:].rstrip() if last_end >= 0 else ""
        opens_next = after_end and markers.header and after_end.endswith(markers.header.rstrip())
        stop = last_end + len(end) if opens_next else len(text)
        if prompt and len(answer) == 1:
            is_call = markers.call_end and end == markers.call_end
            self._note_end(end if is_call or not markers.ends else markers.ends[0])
            rewritten_ids = prompt_ids[shared_length(prompt_ids, ids) :]
            rewritten = self.tokenizer.backend.decode(rewritten_ids, skip_special_tokens=False)
            if markers.header and markers.header in rewritten:
                self.findings.add(Finding.PROMPT_REWRITTEN)
            return ids, _tokens_within(encoding, [(0, stop)]) if opens_next else np.ones(len(ids), np.bool_)
        # The answer has messages of other roles, such as a tool's, or no prompt tells where it starts.
        spans = self._spans(messages, options, text, trained)
        if spans and trained[-1] == len(messages) - 1:
            spans[-1] = (spans[-1][0], stop)
        return ids, _tokens_within(encoding, spans)

    def _trained(self, messages: list[Message], start: int) -> list[int]:
        """The assistant's turns from `start` on that are targets."""
        turns = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
        turns = turns[-1:] if self.last_turn else turns
        return [index for index in turns if messages[index].get("weight", 1) != 0]

    def _render(self, messages: list[Message], options: Options, start: int) -> tuple[str, Any, list[int]]:
        """The text, its tokens, and the turns from `start` on that are targets."""
        text = self.template.render(messages, options)
        self.rendered_count += 1
        if not text:
            raise RowFault("the chat template writes nothing for this conversation.")
        wanted = self._trained(messages, start)
        findings, trained = dropped_parts(self.template, messages, options, text, wanted)
        if self.needs_targets and trained:
            text += self.template.closing(messages)
        self.findings |= findings if self.needs_targets else findings - {Finding.TURN_EMPTIED}
        return text, self.tokenizer.encode(text), trained if self.needs_targets else []

    def _spans(self, messages: list[Message], options: Options, text: str, trained: list[int]) -> list[Span]:
        if not trained:
            return []
        markers, spans = self.template.markers, []
        goes_on_at = None
        for segment in self.template.segments(messages, options, text, trained):
            self._note_end(markers.stop_for(segment.end))
            # A model that does not stop after its reasoning writes the next header itself.
            is_own_header = goes_on_at == segment.start - len(markers.header)
            start = segment.start - len(markers.header) if is_own_header else segment.start
            spans.append((start, segment.stop))
            goes_on_at = segment.stop if segment.end == markers.inner_end else None
        return spans

    def _note_end(self, marker: str) -> None:
        if marker in self.tokenizer.added_tokens:
            self.stop_ids.add(self.tokenizer.added_tokens[marker])
        else:
            self.findings.add(Finding.END_IS_NO_TOKEN)

    def _sequence(self, ids: list[int] | NDArray[np.int32], is_target: NDArray[np.bool_]) -> TokenSequence:
        is_target[:1] = False  # No position comes before the first token to predict it.
        is_target &= self.needs_targets
        return TokenSequence(self.tokenizer.to_array(ids), is_target)


def _tokens_within(encoding: Any, spans: list[Span]) -> NDArray[np.bool_]:
    """A token that straddles a span's edge counts as inside."""
    inside = np.zeros(len(encoding.ids), np.bool_)
    if spans:
        starts, ends = np.ascontiguousarray(np.asarray(encoding.offsets).T)
        for start, end in spans:
            inside[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
    return inside
