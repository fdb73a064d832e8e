"""Which examples a row gives for each task, and what happens to a row that is too long."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import xxhash

from nemo_lite.config.schema import DataSettings, TaskName
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.rows import Row, Rows, as_bool
from nemo_lite.data.rows.columns import Columns
from nemo_lite.data.rows.conversations import is_conversation
from nemo_lite.data.store import Chunk, record_type
from nemo_lite.data.tokens import shapes
from nemo_lite.data.tokens.chat import Options
from nemo_lite.data.tokens.labels import LabelEncoder
from nemo_lite.data.tokens.report import Finding, LeftOut, RowFault, Tally, at
from nemo_lite.data.tokens.sequences import Sequencer
from nemo_lite.data.tokens.shapes import Part
from nemo_lite.support.errors import NemoLiteError

# `score` is a reward model reading single answers.
Kind = TaskName | Literal["score"]

_PAIRS = "chosen and rejected (with or without a prompt), or messages and rejected_response"
_NEEDS = {
    "sft": "task=sft needs messages, prompt and completion, or text",
    "dpo": f"task=dpo needs {_PAIRS}",
    "reward": f"a reward model's pairs need {_PAIRS}",
    "kto": "task=kto needs prompt, completion and label; messages and label; or chosen and rejected",
    "seq_cls": "a classifier needs text or messages",
    "score": "a reward model scores prompt and completion, messages, or text (or pairs, if every row is one)",
}
_UNREAD = {
    "sft": {"chosen", "rejected", "rejected_response", "label", "margin"},
    "dpo": {"text", "label", "margin"},
    "reward": {"text", "label"},
    "kto": {"text", "margin"},
    "seq_cls": {"prompt", "chosen", "rejected", "rejected_response", "margin"},
}


@dataclass(frozen=True)
class _Draft:
    sequences: list[TokenSequence]
    prompt_length: int
    label: list[float]
    prompt: Part
    goes_last: bool = False  # KTO: the rejected half of a pair

    def prompt_hash(self, row_index: int) -> int:
        """A row with an empty prompt shares it with no other."""
        if self.prompt and shapes.is_ids(self.prompt):  # `repr` would take longer than all other work on ids
            return xxhash.xxh3_64_intdigest(self.sequences[0].tokens[: len(self.prompt)].tobytes())
        return xxhash.xxh3_64_intdigest(repr(self.prompt or row_index).encode())


@dataclass
class EncodedRows:
    chunk: Chunk
    prompt_hashes: list[int] = field(default_factory=list)  # for each example, as is `goes_last`
    goes_last: list[bool] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    left_out: dict[int, Finding] = field(default_factory=dict)  # by source row
    stop_ids: set[int] = field(default_factory=set)
    last_ids: set[int] = field(default_factory=set)


class RowEncoder:
    def __init__(
        self,
        kind: Kind,
        sequencer: Sequencer,
        data: DataSettings,
        max_length: int,
        labels: LabelEncoder | None,
    ) -> None:
        """`labels` reads a classifier's labels, if the rows have them."""
        self.kind, self.sequencer, self.data, self.max_length = kind, sequencer, data, max_length
        self.labels = labels
        label_width = self.labels.width if self.labels else int(kind in ("kto", "reward"))
        self.record = record_type(2 if kind in ("dpo", "reward") else 1, label_width)

    def encode(self, rows: Rows, start: int, stop: int) -> EncodedRows:
        examples, source_rows = [], []
        result = EncodedRows(Chunk.of([], [], self.record))
        findings = self.sequencer.findings
        for index, row in enumerate(rows.slice(start, stop), start):
            with at(row.place):
                for draft in self._drafts(row):
                    try:
                        example = self._fit(draft)
                    except LeftOut as left_out:
                        findings.add(left_out.finding)
                        result.left_out[index] = left_out.finding
                        continue
                    examples.append(example)
                    source_rows.append(index)
                    result.prompt_hashes.append(draft.prompt_hash(index))
                    result.goes_last.append(draft.goes_last)
                    result.last_ids.update(int(sequence.tokens[-1]) for sequence in example.sequences)
            while findings:
                result.tally.add(findings.pop(), [row.place])
        result.chunk = Chunk.of(examples, source_rows, self.record)
        result.stop_ids, self.sequencer.stop_ids = self.sequencer.stop_ids, set()
        return result

    def _drafts(self, row: Row) -> list[_Draft]:
        fields = row.fields
        options = fields.get("chat_template_kwargs", {})
        if "tools" in fields:
            options = options | {"tools": fields["tools"]}
        drafts, renders = [], self.sequencer.renders
        if self.kind in ("dpo", "reward"):
            if shapes.is_pair(fields):
                label = [fields.get("margin", 0.0)] if self.kind == "reward" else []
                drafts = [self._answered(*self._pair(fields), options, label)]
        elif self.kind == "kto":
            drafts = self._kto(fields, options, row.place)
        elif self.kind == "seq_cls":
            drafts = self._classified(fields, options)
        else:
            drafts = self._single(fields, options)
        if not drafts:
            present = ", ".join(str(name) for name, value in row.original.items() if value is not None)
            raise RowFault(
                f"{_NEEDS[self.kind]}, but the row has {present or 'no values'}. {_way_out(fields)}"
            )
        if self.kind == "sft" and "label" in fields:  # a forgotten task=kto would teach the bad answers
            self.sequencer.findings.add(Finding.LABEL_UNREAD)
        if (options or self.data.chat_template_kwargs) and self.sequencer.renders == renders:
            self.sequencer.findings.add(Finding.NO_TEMPLATE)
        return drafts

    def _single(self, fields: shapes.Fields, options: Options) -> list[_Draft]:
        last_turn = self.sequencer.last_turn
        if completion := shapes.read_completion(fields):
            return [self._answered(*completion, options, [])]
        if messages := fields.get("messages"):
            sequence = self.sequencer.conversation(messages, options)
            return [_Draft([sequence], 0, [], shapes.first_prompt(messages, last_turn))]
        if "text" not in fields:
            return []
        if last_turn:
            self.sequencer.findings.add(Finding.NO_TURNS)
        return [_Draft([self.sequencer.text(fields["text"])], 0, [], fields["text"])]

    def _pair(self, fields: shapes.Fields) -> tuple[Part, list[Part]]:
        prompt, answers = shapes.read_pair(fields)
        if shapes.lacks_prompt(fields, prompt, answers):
            self.sequencer.findings.add(Finding.NO_PROMPT)
        return prompt, answers

    def _answered(self, prompt: Part, answers: list[Part], options: Options, label: list[float]) -> _Draft:
        return _Draft(*self.sequencer.answers(prompt, answers, options), label, prompt)

    def _kto(self, fields: shapes.Fields, options: Options, place: str) -> list[_Draft]:
        completion = shapes.read_completion(fields)
        if shapes.is_pair(fields) and not (completion and "label" in fields):
            prompt, answers = self._pair(fields)
            if answers[0] == answers[1]:
                self.sequencer.findings.add(Finding.IDENTICAL)
            return [
                _Draft(
                    *self.sequencer.answers(prompt, [answer], options), [label], prompt, goes_last=not label
                )
                for answer, label in zip(answers, (1.0, 0.0), strict=True)
            ]
        if "label" not in fields or not (completion or "messages" in fields):
            return []
        if completion is None:
            prompt, answer = shapes.split_last_turn(fields["messages"])
            completion = prompt, [answer]
        return [self._answered(*completion, options, [float(as_bool(fields["label"], place))])]

    def _classified(self, fields: shapes.Fields, options: Options) -> list[_Draft]:
        part = fields.get("text", fields.get("messages"))
        if part is None:
            return []
        if is_conversation(part):
            sequence = self.sequencer.conversation(part, options)
        else:
            sequence = self.sequencer.classifier_text(part)
        return [_Draft([sequence], 0, self.labels.encode(fields.get("label")) if self.labels else [], part)]

    def _fit(self, draft: _Draft) -> Example:
        sequences, findings, limit = draft.sequences, self.sequencer.findings, self.max_length
        if not all(sequences):
            raise LeftOut(Finding.NO_TOKENS)
        if self._lacks_targets(sequences):
            raise LeftOut(Finding.NO_TARGET)
        identical = Finding.IDENTICAL if _are_identical(sequences) else None
        if (longest := max(map(len, sequences))) > limit:
            if self.data.overlong == "error":
                raise RowFault(
                    f"the row has {longest:,} tokens, and data.max_length is {limit:,}. "
                    "Raise that, or set data.overlong to drop or truncate."
                )
            if self.data.overlong == "drop":
                raise LeftOut(Finding.OVERLONG)
            sequences = [TokenSequence(whole.tokens[:limit], whole.is_target[:limit]) for whole in sequences]
            if draft.prompt_length >= limit or self._lacks_targets(sequences):
                raise LeftOut(Finding.ANSWER_CUT_OFF)
            findings.add(Finding.TRUNCATED)
            identical = identical or (Finding.IDENTICAL_WHEN_CUT if _are_identical(sequences) else None)
        if identical:
            findings.add(identical)
        # KTO joins this prompt to another row's answer, whose first token needs one before it.
        prompt_length = max(draft.prompt_length, self.kind == "kto")
        return Example(tuple(sequences), int(prompt_length), np.array(draft.label, np.float32))

    def _lacks_targets(self, sequences: list[TokenSequence]) -> bool:
        return self.sequencer.needs_targets and not all(sequence.is_target.any() for sequence in sequences)


def _way_out(fields: shapes.Fields) -> str:
    has_answer = "messages" in fields or {"prompt", "completion"} <= fields.keys()
    suited = {
        "task=dpo or task=reward": shapes.is_pair(fields),
        "task=kto": has_answer and "label" in fields,
        "task=seq_cls": "text" in fields and "label" in fields,
        "task=sft": has_answer,
    }
    task = next((f"It suits {task}; or rename" for task, suits in suited.items() if suits), "Rename")
    return f"{task} a column with +data.columns.OURS=THEIRS."


def check_renames_are_read(data: DataSettings, task: TaskName) -> None:
    if unread := [ours for ours in Columns(data.columns).renames if ours in _UNREAD[task]]:
        raise NemoLiteError(f"data.columns.{unread[0]} has no effect on task={task}: {_NEEDS[task]}.")


def resolve_max_length(data: DataSettings, config: dict) -> int:
    context = config.get("max_position_embeddings")
    if context and data.max_length and data.max_length > context:
        raise NemoLiteError(
            f"data.max_length={data.max_length} is more than the model's context of {context} tokens "
            "(max_position_embeddings)."
        )
    if max_length := data.max_length or context:
        return max_length
    raise NemoLiteError("The model's config.json has no max_position_embeddings. Set data.max_length.")


def _are_identical(sequences: list[TokenSequence]) -> bool:
    return len(sequences) == 2 and np.array_equal(sequences[0].tokens, sequences[1].tokens)
