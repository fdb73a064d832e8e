"""Findings about rows. Unlike a fault, a finding does not end the run: it is counted into a warning."""

from dataclasses import dataclass, field
from enum import Enum

_PLACES_SHOWN = 3


class Finding(Enum):
    OVERLONG = (
        "left out for having more than {max_length} tokens "
        "(set data.overlong=truncate, or raise data.max_length if the model's context allows)"
    )
    ANSWER_CUT_OFF = "left out because no answer starts within data.max_length={max_length} tokens"
    NO_TARGET = "left out for having no token to train on"
    NO_TOKENS = "left out for having no tokens"
    TRUNCATED = "cut to data.max_length={max_length} tokens"
    IDENTICAL = "with identical chosen and rejected answers, which carry no preference"
    IDENTICAL_WHEN_CUT = "whose answers are identical once cut to data.max_length={max_length} tokens"
    LABEL_UNREAD = "with a label, which task=sft does not read (task=kto and task=seq_cls do)"
    FIRST_TOKEN = "whose answer's first token is no target, as neither a prompt nor a BOS comes before it"
    NO_PROMPT = (
        "whose chosen and rejected have no prompt, neither in a column nor at their start "
        "(if a column holds it, set +data.columns.prompt=NAME, or +data.columns.query=NAME for a chat)"
    )
    NO_TURNS = "of plain text, which has no turns: all of it is trained, despite data.train_on=last_turn"
    NO_TEMPLATE = "with tools or chat_template_kwargs that are not used, as the row is no conversation"
    REASONING_DROPPED = (
        "with reasoning that the chat template dropped (many keep it only after the last user turn: "
        "give each answer a row of its own, and set data.train_on=last_turn for SFT)"
    )
    SYSTEM_DROPPED = "with a system message that the chat template does not write (see data.chat_template)"
    TOOLS_DROPPED = "with tools or tool calls that the chat template does not write (see data.chat_template)"
    TEXT_DROPPED = "with text beside a tool call that the chat template does not write"
    PROMPT_REWRITTEN = (
        "whose prompt the chat template writes differently once an answer follows, "
        "so that the prompt's end counts as answer"
    )
    END_IS_NO_TOKEN = (
        "whose turns do not end in a special token of this tokenizer, so `generate` will not stop there "
        "(choose a data.chat_template made for this tokenizer)"
    )


@dataclass
class Tally:
    counts: dict[Finding, int] = field(default_factory=dict)
    places: dict[Finding, list[str]] = field(default_factory=dict)

    def add(self, finding: Finding, places: list[str], count: int = 1) -> None:
        self.counts[finding] = self.counts.get(finding, 0) + count
        self.places[finding] = (self.places.get(finding, []) + places)[:_PLACES_SHOWN]

    def merge(self, other: "Tally") -> None:
        for finding, count in other.counts.items():
            self.add(finding, other.places[finding], count)

    def describe(self, row_count: int, max_length: int) -> list[str]:
        return [
            f"{self.counts[finding]:,} of {row_count:,} rows {finding.value.format(max_length=max_length)}. "
            f"First: {'; '.join(self.places[finding])}."
            for finding in Finding
            if finding in self.counts
        ]
