"""Text, conversations and token ids become sequences with their targets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_lite.data.example import TokenSequence
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.tokens.chat import ChatTemplate, Options, dropped_parts
from nemo_lite.data.tokens.markers import Span
from nemo_lite.data.tokens.report import Finding
from nemo_lite.data.tokens.shapes import Part, is_ids, shared_length
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.values import RowFault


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
        self.renders = 0  # conversations that went through the template

    def text(self, text: str) -> TokenSequence:
        """Every token is a target."""
        ids = self._plain_with_eos("", text)
        return self._sequence(ids, np.ones(len(ids), np.bool_))

    def classifier_text(self, text: str) -> TokenSequence:
        ids = self.tokenizer.encode(text, add_special_tokens=True).ids
        return self._sequence(ids, np.zeros(len(ids), np.bool_))

    def conversation(self, messages: list[Message], options: Options) -> TokenSequence:
        trained = self._trained(messages, 0)
        text, encoding = self._render(messages, options, trained)
        spans = self._spans(messages, options, text, trained) if self.needs_targets else []
        return self._sequence(encoding.ids, _tokens_within(encoding, spans))

    def answers(self, prompt: Part, answers: list[Part], options: Options) -> tuple[list[TokenSequence], int]:
        """The prompt joined to each answer, and the number of tokens before the answers start."""
        if isinstance(prompt, str):
            prompt_ids = self.tokenizer.plain_ids(prompt)
        elif is_conversation(prompt):
            prompt_ids = self.tokenizer.encode(
                self.template.render(prompt, options, generation_prompt=True)
            ).ids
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
            ids = self._plain_with_eos(prompt, answer)
        else:
            ids = prompt_ids + self.tokenizer.encode(self.tokenizer.with_eos(answer)).ids
            self.stop_ids.add(ids[-1])
        return ids, np.ones(len(ids), np.bool_)

    def _join_conversation(
        self, prompt: list[Message], prompt_ids: list[int], answer: list[Message], options: Options
    ) -> tuple[list[int], NDArray[np.bool_]]:
        messages = prompt + answer
        trained = self._trained(messages, len(prompt))
        text, encoding = self._render(messages, options, trained)
        ids = encoding.ids
        if not self.needs_targets or not trained:
            return ids, np.zeros(len(ids), np.bool_)
        markers = self.template.markers
        if prompt and len(answer) == 1:
            self._note_end(markers.ends[0] if markers.ends else "")
            lost = prompt_ids[shared_length(prompt_ids, ids) :]
            lost_text = self.tokenizer.backend.decode(lost, skip_special_tokens=False)
            if any(header in lost_text for header in markers.headers):
                self.findings.add(Finding.PROMPT_REWRITTEN)
            return ids, np.ones(len(ids), np.bool_)
        # The answer holds other voices, such as a tool's, or no prompt tells where it starts.
        spans = self._spans(messages, options, text, trained)
        if trained[-1] == len(messages) - 1:
            spans[-1] = (spans[-1][0], len(text))
        return ids, _tokens_within(encoding, spans)

    def _trained(self, messages: list[Message], start: int) -> list[int]:
        """The assistant's turns from `start` on that are targets."""
        turns = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
        turns = turns[-1:] if self.last_turn else turns
        return [index for index in turns if messages[index].get("weight", 1) != 0]

    def _render(self, messages: list[Message], options: Options, trained: list[int]) -> tuple[str, Any]:
        text = self.template.render(messages, options)
        self.renders += 1
        if not text:
            raise RowFault("the chat template writes nothing for this conversation.")
        self.findings |= dropped_parts([messages[index] for index in trained], messages, options, text)
        return text, self.tokenizer.encode(text)

    def _spans(self, messages: list[Message], options: Options, text: str, trained: list[int]) -> list[Span]:
        if not trained:
            return []
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        span_of = dict(zip(turns, self.template.assistant_spans(messages, options, text), strict=True))
        last_turn = text[slice(*span_of[trained[-1]])]
        self._note_end(next(end for end in self.template.markers.ends if last_turn.endswith(end)))
        return [span_of[index] for index in trained]

    def _note_end(self, marker: str) -> None:
        if marker in self.tokenizer.added_tokens:
            self.stop_ids.add(self.tokenizer.added_tokens[marker])
        else:
            self.findings.add(Finding.END_IS_NO_TOKEN)

    def _plain_with_eos(self, prompt: str, answer: str) -> list[int]:
        ids = self.tokenizer.plain_ids(prompt + self.tokenizer.with_eos(answer))
        self.stop_ids.add(ids[-1])
        return ids

    def _sequence(self, ids: list[int], is_target: NDArray[np.bool_]) -> TokenSequence:
        is_target[: 1 if self.needs_targets else None] = False
        return TokenSequence(self.tokenizer.to_array(ids), is_target)


def _tokens_within(encoding: Any, spans: list[Span]) -> NDArray[np.bool_]:
    """A token that straddles a span's edge counts as inside."""
    inside = np.zeros(len(encoding), np.bool_)
    if spans:
        starts, ends = np.ascontiguousarray(np.array(encoding.offsets).T)
        for start, end in spans:
            inside[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
    return inside
