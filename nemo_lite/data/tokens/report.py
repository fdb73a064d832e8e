"""Findings about rows. They are counted over all rows, and then give a warning or refuse the run."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

PLACES_SHOWN = 3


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
    NO_ANSWER = "left out for having a null in the column that data.columns names as the answer"
    NO_WINNER = "left out for having a null in best, as none of their samples won"
    EMPTY_ANSWER = "with an empty answer, which is kept"
    NO_TOKENS = "left out for having no tokens"
    TRUNCATED = "cut to data.max_length={max_length} tokens (raise that if the model's context allows)"
    TRUNCATED_TEXT = (
        "cut to data.max_length={max_length} tokens (set data.overlong=split to train on all of a text)"
    )
    IDENTICAL = "with identical chosen and rejected answers, which carry no preference"
    IDENTICAL_WHEN_CUT = "whose answers are identical once cut to data.max_length={max_length} tokens"
    LABEL_UNREAD = "with a label, which task=sft does not read (task=kto and task=seq_cls do)"
    UNDESIRABLE = (
        "labelled false, whose answers task=sft would teach "
        "(use task=kto, remove those rows, or set +data.columns.label=null to train on all)"
    )
    FIRST_TOKEN = "whose answer's first token is no target, as neither a prompt nor a BOS comes before it"
    NO_PROMPT = (
        "whose chosen and rejected have no prompt, neither in a column nor at their start "
        "(if a column holds it, set +data.columns.prompt=NAME, or +data.columns.query=NAME for a chat)"
    )
    PROMPT_UNREAD = (
        "whose chosen and rejected have no prompt, though a column seems to hold it "
        "(set +data.columns.prompt=NAME, or +data.columns.query=NAME for a chat)"
    )
    PACKED = "that pack several sequences, which would attend to each other (give each a row of its own)"
    NO_TURNS = "of plain text, which has no turns: all of it is trained, despite data.train_on=last_turn"
    NO_TEMPLATE = "with tools or chat_template_kwargs that are not used, as the row is no conversation"
    RENAME_UNREAD = (
        "with a column that data.columns names, but that has no place among the row's other fields "
        "(remove that rename, or leave the other column unread as in +data.columns.messages=null)"
    )
    REASONING_DROPPED = (
        "with reasoning that the chat template does not write "
        "(set data.chat_template to one that does, or remove the reasoning)"
    )
    THINKING_IS_OFF = "with reasoning, though the chat template's prompt leaves no room for it ({think})"
    REASONING_UNSEEN = "whose last turn has reasoning that the chat template does not show to the model"
    EMPTY_THOUGHT = (
        "with no reasoning, for which the chat template asks for an empty thought. "
        "Training on that teaches the model not to think ({do_not_think})"
    )
    SYSTEM_DROPPED = (
        "with a system message that the chat template does not write "
        "(set data.chat_template to one that does, or remove the message)"
    )
    TOOLS_DROPPED = (
        "with tools that the chat template does not write "
        "(set data.chat_template=with_tools, or leave them out with +data.columns.tools=null)"
    )
    CALLS_DROPPED = (
        "with a tool call or a result that the chat template does not write (set "
        "data.chat_template=with_tools; if it writes only one call a turn, give each call a turn of its own)"
    )
    TEXT_DROPPED = (
        "with text beside a tool call that the chat template does not write "
        "(set data.chat_template to one that does, or remove the text)"
    )
    TURNS_REWRITTEN = (
        "with an answer of several turns, which is judged as one sequence, though the chat template rewrites "
        'a turn once another follows (give the earlier turns "weight": 0, or set data.chat_template to one '
        "that keeps them)"
    )
    END_IS_NO_TOKEN = (
        "whose turns end in no special token of this tokenizer, so an EOS is trained after each "
        "(model.new_tokens can make the template's marker a token)"
    )


# These findings refuse the run, because it would train something other than what the rows hold.
REFUSED = {
    *(Finding.UNDESIRABLE, Finding.RENAME_UNREAD, Finding.REASONING_DROPPED, Finding.THINKING_IS_OFF),
    *(Finding.SYSTEM_DROPPED, Finding.TOOLS_DROPPED, Finding.CALLS_DROPPED, Finding.TEXT_DROPPED),
    *(Finding.TURNS_REWRITTEN, Finding.PROMPT_UNREAD, Finding.PACKED),
}


def thinking_advice(option: str | None) -> dict[str, str]:
    """`option` is the template's variable that turns thinking on and off."""
    if option is None:
        other = "set data.chat_template to another"
        return {"think": f"remove it, or {other}", "do_not_think": f"give the rows reasoning, or {other}"}
    key = f"+data.chat_template_kwargs.{option}"
    return {
        "think": f"set {key}=true, or remove the reasoning",
        "do_not_think": f"set {key}=false to train and serve without thinking, or give the rows reasoning",
    }


@dataclass
class Tally:
    """What tokenizing has shown about some rows. The tallies of all chunks of a split are merged."""

    counts: Counter[Finding] = field(default_factory=Counter)
    places: dict[Finding, list[str]] = field(default_factory=dict)  # The first rows with each finding.
    tokens: int = 0  # The tokens of all rows, before any is cut or left out.
    lost_tokens: Counter[Finding] = field(default_factory=Counter)
    # What the rows say and we do not read, each with the place where it was first seen.
    unread: dict[str, str] = field(default_factory=dict)
    left_out: dict[int, str] = field(default_factory=dict)  # Why a row gave no example, by its number.
    # Each of these has a row's place and what is wrong, by the row's number.
    faults: dict[int, tuple[str, str]] = field(default_factory=dict)
    refused: dict[int, tuple[str, Finding]] = field(default_factory=dict)
    stop_ids: set[int] = field(default_factory=set)  # The tokens that ended a trained answer.
    last_ids: set[int] = field(default_factory=set)  # The tokens that ended a sequence.

    def add(self, finding: Finding, places: list[str], count: int = 1) -> None:
        self.counts[finding] += count
        self.places[finding] = (self.places.get(finding, []) + places)[:PLACES_SHOWN]

    def merge(self, other: "Tally") -> None:
        for finding, count in other.counts.items():
            self.add(finding, other.places[finding], count)
        self.tokens += other.tokens
        self.lost_tokens += other.lost_tokens
        self.left_out |= other.left_out
        self.faults |= other.faults
        self.refused |= other.refused
        self.stop_ids |= other.stop_ids
        self.last_ids |= other.last_ids
        for name, place in other.unread.items():
            self.unread.setdefault(name, place)

    def describe(self, row_count: int, **words: object) -> dict[Finding | None, str]:
        """A line for each finding, with `words` filled in. The line under None names what is not read."""
        lines: dict[Finding | None, str] = {}
        for finding in filter(self.counts.__contains__, Finding):
            what = finding.value.format(**words)
            lost = self.lost_tokens[finding]
            share = f"That loses {lost / self.tokens:.1%} of all tokens. " if lost else ""
            lines[finding] = (
                f"{self.counts[finding]:,} of {row_count:,} rows {what}. "
                f"{share}First: {'; '.join(self.places[finding])}."
            )
        if unread := [f"{name} (first in {place})" for name, place in self.unread.items()]:
            lines[None] = f"not read, and so without effect: {'; '.join(unread[:30])}."
        return lines
