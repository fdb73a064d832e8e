"""Findings about rows. Unlike a fault, a finding does not end the run: it is counted into a warning."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

_PLACES_SHOWN = 3


class Finding(Enum):
    OVERLONG = (
        "left out for having more than {max_length} tokens "
        "(set data.overlong=truncate, or raise data.max_length if the model's context allows)"
    )
    OVERLONG_TEXT = (
        "left out for having more than {max_length} tokens (set data.overlong=split to keep all of a text, "
        "data.overlong=truncate for its start, or raise data.max_length if the model's context allows)"
    )
    ANSWER_CUT_OFF = (
        "left out because no answer starts within data.max_length={max_length} tokens (raise that)"
    )
    NO_TARGET = "left out for having no token to train on"
    NO_TOKENS = "left out for having no tokens"
    TRUNCATED = "cut to data.max_length={max_length} tokens (raise that if the model's context allows)"
    TRUNCATED_TEXT = (
        "cut to data.max_length={max_length} tokens (set data.overlong=split to train on all of a text)"
    )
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
    EARLIER_REASONING_DROPPED = (
        "with reasoning that the chat template drops from earlier turns "
        "(give each answer a row of its own that ends with it, and set data.train_on=last_turn for SFT)"
    )
    REASONING_DROPPED = (
        "with reasoning that the chat template does not write, even in the last turn "
        "(set data.chat_template to one that does)"
    )
    TURN_EMPTIED = (
        "with a turn that is not trained, as the chat template drops its tool calls or leaves it empty "
        "(set data.chat_template to one that writes the turn)"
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
    """How many rows have each finding, and where the first of them are."""

    counts: Counter[Finding] = field(default_factory=Counter)
    places: dict[Finding, list[str]] = field(default_factory=dict)
    tokens: int = 0  # Those of all rows, at their full length.
    lost_tokens: Counter[Finding] = field(default_factory=Counter)
    # What the rows say and we do not read, each with the place where it was first seen.
    unread: dict[str, str] = field(default_factory=dict)

    def add(self, finding: Finding, places: list[str], count: int = 1) -> None:
        self.counts[finding] += count
        self.places[finding] = (self.places.get(finding, []) + places)[:_PLACES_SHOWN]

    def merge(self, other: "Tally") -> None:
        for finding, count in other.counts.items():
            self.add(finding, other.places[finding], count)
        self.tokens += other.tokens
        self.lost_tokens += other.lost_tokens
        for name, place in other.unread.items():
            self.unread.setdefault(name, place)

    def describe(self, row_count: int, max_length: int) -> list[str]:
        lines = []
        for finding in filter(self.counts.__contains__, Finding):
            what = finding.value.format(max_length=max_length)
            lost = self.lost_tokens[finding]
            share = f"That loses {lost / self.tokens:.1%} of all tokens. " if lost else ""
            lines.append(
                f"{self.counts[finding]:,} of {row_count:,} rows {what}. "
                f"{share}First: {'; '.join(self.places[finding])}."
            )
        if unread := [f"{name} (first in {place})" for name, place in self.unread.items()]:
            lines.append(f"not read, and so without effect: {'; '.join(unread[:30])}.")
        return lines
