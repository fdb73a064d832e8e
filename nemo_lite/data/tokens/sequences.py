"""Text, conversations and token ids become sequences with their targets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_lite.data.example import TokenSequence
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.token_rows import targets_of
from nemo_lite.data.tokens.chat import Options
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer, Marked
from nemo_lite.data.tokens.report import Finding
from nemo_lite.data.tokens.shapes import Part, is_ids, shared_length


class SequenceBuilder:
    """Without `needs_targets` (for a head or a prompt) no token is a target, and no turn is looked for."""

    def __init__(self, conversations: ConversationTokenizer, needs_targets: bool) -> None:
        self.conversations, self.needs_targets = conversations, needs_targets
        self.tokenizer, self.template = conversations.tokenizer, conversations.template
        self.findings, self.stop_ids = conversations.findings, conversations.stop_ids
        self.rendered_count = 0  # How many conversations went through the template.

    def text(self, text: str) -> TokenSequence:
        """Every token is a target."""
        ids = self.tokenizer.plain_array(self.tokenizer.with_eos(text))
        self.stop_ids.add(int(ids[-1]))
        return self._sequence(ids, np.ones(len(ids), np.bool_))

    def token_ids(self, ids: list[int], labels: Any) -> TokenSequence:
        """Without labels, every token is a target."""
        is_target = [True] * len(ids) if labels is None else targets_of(ids, labels)
        return self._sequence(ids, np.array(is_target, np.bool_))

    def conversation(self, messages: list[Message], options: Options) -> list[TokenSequence]:
        return [self._sequence(*each) for each in self._conversation(messages, options, None)]

    def prompt(self, prompt: Part, options: Options) -> TokenSequence:
        """No token is a target. The export must stop where its replies did."""
        if is_conversation(prompt):
            self.rendered_count += 1
            self.stop_ids.update(self.template.stop_ids)
        ids = self.template.prompt_ids(prompt, options)
        return self._sequence(ids, np.zeros(len(ids), np.bool_))

    def answers(self, prompt: Part, answers: list[Part], options: Options) -> tuple[list[TokenSequence], int]:
        """The prompt joined to each answer, and the number of tokens before the answers start."""
        prompt_ids = self.template.prompt_ids(prompt, options)
        joined = [each for answer in answers for each in self._join(prompt, prompt_ids, answer, options)]
        prompt_length = min(shared_length(prompt_ids, ids) for ids, _ in joined)
        sequences = []
        for ids, weights in joined:
            weights[:prompt_length] = 0
            if self.needs_targets and weights[:1].any():
                self.findings.add(Finding.FIRST_TOKEN)
            sequences.append(self._sequence(ids, weights))
        return sequences, prompt_length

    def _join(self, prompt: Any, prompt_ids: list[int], answer: Any, options: Options) -> list[Marked]:
        """The ids of prompt and answer together. The caller then takes the prompt out of the targets."""
        if is_conversation(answer):
            return self._conversation(prompt + answer, options, len(prompt))
        if is_ids(answer):
            ids = prompt_ids + answer
        elif isinstance(prompt, str):
            ids = self.tokenizer.plain_ids(prompt + self.tokenizer.with_eos(answer))
            self.stop_ids.add(ids[-1])
        else:
            ids = prompt_ids + self.tokenizer.encode(self.tokenizer.with_eos(answer)).ids
            self.stop_ids.add(ids[-1])
        return [(ids, np.ones(len(ids), np.bool_))]

    def _conversation(self, messages: list[Message], options: Options, start: int | None) -> list[Marked]:
        self.rendered_count += 1
        if self.needs_targets:
            return self.conversations.with_targets(messages, options, start)
        return [self.conversations.whole(messages, options)]

    def _sequence(self, ids: list[int] | NDArray[np.int32], weights: NDArray[Any]) -> TokenSequence:
        return TokenSequence.weighted(self.tokenizer.to_array(ids), weights * self.needs_targets)
