"""A conversation becomes sequences in which each trained turn follows the prompt that a server would send."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_lite.data.rows.conversations import Message
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.dropped import dropped_from_context, dropped_from_turn
from nemo_lite.data.tokens.report import Finding
from nemo_lite.data.tokens.thoughts import EMPTY_THOUGHT, answer_of, open_thought, reasoning_of
from nemo_lite.data.tokens.turns import Turn, served_turn, served_turns
from nemo_lite.data.values import RowFault

Span = tuple[int, int, float]  # A start and a stop in characters, and the loss weight between them.
Marked = tuple[list[int], NDArray[Any]]  # Token ids and their loss weights, which are 0 outside the targets.

_NEARBY = 64  # Text that is more characters than this away from a position does not change its tokens.


class ConversationTokenizer:
    def __init__(self, template: ChatTemplate, last_turn: bool, may_split: bool) -> None:
        """With `may_split`, a conversation can give several sequences. Only SFT's loss allows that."""
        self.template, self.tokenizer = template, template.tokenizer
        self.last_turn, self.may_split = last_turn, may_split
        self.findings: set[Finding] = set()  # The caller collects and clears these after each row.
        self.stop_ids: set[int] = set()  # The tokens that have ended a trained turn.

    def whole(self, messages: list[Message], options: Options) -> Marked:
        """The whole rendered text with no targets, as a model with a head reads it."""
        if not (text := self.template.render(messages, options)):
            raise RowFault("the chat template writes nothing for this conversation.")
        self.findings |= dropped_from_context(self.template, messages, options, text, is_prompt=False)
        if reasoning_of(messages[-1]) not in text:
            self.findings.add(Finding.REASONING_UNSEEN)
        return marked(self.tokenizer.encode(text), [])

    def with_targets(self, messages: list[Message], options: Options, start: int | None) -> list[Marked]:
        """Train the assistant's turns from `start` on. `start` is None if the row has no separate prompt."""
        if not (turns := self._trained_turns(messages, options, start or 0)):
            return [self.whole(messages, options)]
        last = max(turns)
        self.findings |= dropped_from_context(
            self.template, messages[:last], options, turns[last].prompt, True
        )
        # Turns share a sequence, here called a chain, as long as each appears unchanged in the next prompt.
        chains: list[list[Turn]] = []
        for turn in turns.values():
            if chains and self._is_unchanged_in(chains[-1][-1], turn.prompt):
                chains[-1].append(turn)
            else:
                chains.append([turn])
        if len(chains) > 1 and not self.may_split:
            chains = [self._as_one_chain(messages, options, turns)]
        return list(map(self._encode, chains))

    def _trained_turns(self, messages: list[Message], options: Options, start: int) -> dict[int, Turn]:
        indices = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
        indices = indices[-1:] if self.last_turn else indices
        indices, turns = [index for index in indices if messages[index].get("weight", 1) != 0], {}
        for index, (turn, rendered) in served_turns(self.template, messages, indices, options).items():
            message = messages[index]
            findings, is_trainable = dropped_from_turn(self.template, rendered, options, turn)
            self.findings |= findings
            if Finding.THINKING_IS_OFF in findings:  # A resumed run goes on without the reasoning.
                plain = {key: value for key, value in message.items() if key != "reasoning_content"}
                plain["content"] = answer_of(message)
                turn = served_turn(self.template, [*messages[:index], plain], index, options)
            if EMPTY_THOUGHT.match(turn.reply) and "</think>" not in message["content"]:
                self.findings.add(Finding.EMPTY_THOUGHT)
            if is_trainable:
                turns[index] = replace(self._with_stop_token(turn), weight=message.get("weight", 1))
        return turns

    def _with_stop_token(self, turn: Turn) -> Turn:
        """A server stops only at a single token. So an EOS is added if the end marker is not one token."""
        added = self.tokenizer.added_tokens
        if turn.end in added:
            self.stop_ids.add(added[turn.end])
            return turn
        reply = self.tokenizer.with_eos(turn.reply)
        if not turn.reply.startswith(reply):
            self.findings.add(Finding.END_IS_NO_TOKEN)
        self.stop_ids.add(self.tokenizer.pretrained.eos_token_id)
        return Turn(turn.prompt, reply, self.tokenizer.eos, turn.reply[len(reply) :])

    def _is_unchanged_in(self, turn: Turn, later_prompt: str) -> bool:
        return later_prompt.startswith(turn.prompt + turn.reply) and self._keeps_prompt_tokens(turn)

    def _keeps_prompt_tokens(self, turn: Turn) -> bool:
        """Tokenized as one text, a prompt's last newline may merge with the first one of the reply."""
        end = turn.prompt[-_NEARBY:]
        alone, joined = (self.tokenizer.encode(text).ids for text in (end, end + turn.reply[:_NEARBY]))
        return joined[: len(alone)] == alone

    def _as_one_chain(self, messages: list[Message], options: Options, turns: dict[int, Turn]) -> list[Turn]:
        """DPO and KTO need one sequence. So the earlier turns are trained as the last prompt writes them."""
        *earlier, (last, final) = turns.items()
        history = self.template.render_closed(messages[:last], options)
        chain = []
        for index, turn in earlier:
            stop = self.template.segments(messages[:last], options, history, [index])[-1].stop
            turn = replace(turn, reply=history[len(turn.prompt) : stop])
            is_whole = reasoning_of(messages[index]) in turn.reply and not open_thought(turn.prompt)
            if turn == turns[index] or is_whole:
                chain += [turn] if final.prompt.startswith(turn.prompt + turn.reply) else []
        if len(chain) < len(earlier):
            self.findings.add(Finding.TURNS_REWRITTEN)
        return [*chain, final]

    def _encode(self, chain: list[Turn]) -> Marked:
        last, tokenizer = chain[-1], self.tokenizer
        spans = [(len(turn.prompt), len(turn.prompt) + len(turn.reply), turn.weight) for turn in chain]
        if self._keeps_prompt_tokens(last):
            return marked(tokenizer.encode(last.prompt + last.reply + last.rest), spans)
        ids, weights = marked(tokenizer.encode(last.prompt), spans[:-1])
        # At the start of a text, SentencePiece would put a space before the reply.
        reply = tokenizer.encode(last.end + last.reply).ids[1:]
        return ids + reply, np.concatenate([weights, np.full(len(reply), last.weight)])


def marked(encoding: Any, spans: list[Span]) -> Marked:
    """Give each token the weight of its span. One that straddles a span's edge counts as inside."""
    ids = encoding.ids
    weights = np.zeros(len(ids), np.float32)
    if spans:
        starts, ends = np.ascontiguousarray(np.asarray(encoding.offsets).T)
        for start, end, weight in spans:
            weights[ends.searchsorted(start, "right") : starts.searchsorted(end)] = weight
    return ids, weights
