"""Which examples a row gives for each task, and what happens to a row that is too long."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.rows.columns import Columns
from nemo_lite.data.rows.conversations import is_conversation
from nemo_lite.data.rows.fields import as_bool
from nemo_lite.data.rows.table import Row, Rows
from nemo_lite.data.store import ExampleArrays, record_type
from nemo_lite.data.tokens import shapes
from nemo_lite.data.tokens.chat import Options
from nemo_lite.data.tokens.labels import LabelEncoder
from nemo_lite.data.tokens.report import Finding, Tally
from nemo_lite.data.tokens.sequences import SequenceBuilder
from nemo_lite.data.tokens.shapes import Part
from nemo_lite.data.values import RowFault, at
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.task_specs import TASKS, TaskSpec

NO_LIMIT = 2**31 - 1
_NEEDS = {
    "answer": "messages, prompt and completion, text, or input_ids",
    "pair": "chosen and rejected (with or without a prompt), or messages and rejected_response",
    "judged": "prompt, completion and label; messages and label; or chosen and rejected",
    "labelled": "text or messages",
}
_UNREAD = {
    "answer": {"chosen", "rejected", "rejected_response", "label"},
    "pair": {"text", "label", "input_ids"},
    "judged": {"text", "input_ids"},
    "labelled": {"prompt", "chosen", "rejected", "rejected_response"},
}


@dataclass(frozen=True)
class _Draft:
    """An example before its length is checked."""

    sequences: list[TokenSequence]
    prompt_length: int
    label: list[float]
    prompt: Part
    goes_last: bool = False  # KTO: the rejected half of a pair
    is_document: bool = False  # All of it is trained, so `data.overlong=split` can cut it anywhere.

    def prompt_hash(self, row_index: int) -> int:
        """A row with an empty prompt shares it with no other."""
        if self.prompt and shapes.is_ids(self.prompt):  # `repr` would take longer than all other work on ids
            return xxhash.xxh3_64_intdigest(self.sequences[0].tokens[: len(self.prompt)].tobytes())
        return xxhash.xxh3_64_intdigest(repr(self.prompt or row_index).encode())


@dataclass
class EncodedRows:
    arrays: ExampleArrays
    prompt_hashes: list[int] = field(default_factory=list)  # for each example, as is `goes_last`
    goes_last: list[bool] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    left_out: dict[int, str] = field(default_factory=dict)  # the reasons, by source row
    stop_ids: set[int] = field(default_factory=set)
    last_ids: set[int] = field(default_factory=set)


class RowEncoder:
    def __init__(
        self,
        task: TaskSpec,
        sequencer: SequenceBuilder,
        data: DataSettings,
        max_length: int,
        labels: LabelEncoder | None,
    ) -> None:
        """`labels` reads a classifier's labels, if the rows have them."""
        self.task, self.sequencer, self.data, self.max_length = task, sequencer, data, max_length
        self.labels = labels
        label_width = labels.width if labels else int(task.rows == "judged" or _reads_margin(task))
        self.record = record_type(2 if task.has_pairs else 1, label_width)

    def encode(self, rows: Rows, start: int, stop: int) -> EncodedRows:
        examples, source_rows = [], []
        result = EncodedRows(ExampleArrays.of([], [], self.record))
        findings = self.sequencer.findings
        for index, row in enumerate(rows.slice(start, stop), start):
            with at(row.place):
                for draft in self._drafts(row):
                    fitted, finding = self._fit(draft)
                    self._count_tokens(draft, fitted, finding, result.tally)
                    if finding:
                        findings.add(finding)
                    if finding and not fitted:
                        result.left_out[index] = finding.value.format(max_length=self.max_length)
                        continue
                    examples += fitted
                    source_rows += [index] * len(fitted)
                    result.prompt_hashes += [draft.prompt_hash(index)] * len(fitted)
                    result.goes_last += [draft.goes_last] * len(fitted)
                    result.last_ids.update(int(sequence.tokens[-1]) for sequence in fitted[-1].sequences)
            for name in row.unread + self._unread_fields(row.fields):
                result.tally.unread.setdefault(name, row.place)
            while findings:
                result.tally.add(findings.pop(), [row.place])
        result.arrays = ExampleArrays.of(examples, source_rows, self.record)
        result.stop_ids, self.sequencer.stop_ids = self.sequencer.stop_ids, set()
        return result

    def _unread_fields(self, fields: shapes.Fields) -> list[str]:
        """Fields for another task, except `text` and `prompt`, which mostly repeat what is read."""
        names = _fields_not_read(self.task) & fields.keys() - {"text", "prompt"}
        if self.task.rows == "answer":  # It has a finding of its own for a label.
            names -= {"label"}
        return [f"the field {name!r}, which task={self.task.name} does not use" for name in sorted(names)]

    def _count_tokens(
        self, draft: _Draft, fitted: list[Example], finding: Finding | None, tally: Tally
    ) -> None:
        tally.tokens += (whole := sum(map(len, draft.sequences)))
        if finding:
            tally.lost_tokens[finding] += whole - sum(
                len(each) for example in fitted for each in example.sequences
            )

    def _drafts(self, row: Row) -> list[_Draft]:
        fields = row.fields
        options = fields.get("chat_template_kwargs", {})
        if "tools" in fields:
            options = options | {"tools": fields["tools"]}
        renders = self.sequencer.renders
        read = {
            "answer": self._single,
            "pair": self._paired,
            "judged": self._judged,
            "labelled": self._classified,
        }
        drafts = read[self.task.rows](fields, options)
        if not drafts:
            present = ", ".join(str(name) for name, value in row.original.items() if value is not None)
            raise RowFault(
                f"{_needs(self.task)}, but the row has {present or 'no values'}. {_advice(fields)}"
            )
        # A user who forgot task=kto would teach the bad answers too.
        if (
            self.task.rows == "answer"
            and not self.task.has_head
            and "label" in fields
            and "input_ids" not in fields
        ):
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
        if (ids := fields.get("input_ids")) is not None:
            sequence = self.sequencer.token_ids(ids, None if self.task.has_head else fields.get("label"))
            # Rows with the same tokens before their first target have the same prompt.
            first_target = int(sequence.is_target.argmax()) if ids else 0
            prompt = ids[:first_target] if first_target > 1 else ids
            return [_Draft([sequence], 0, [], prompt, is_document=bool(sequence.is_target[1:].all()))]
        if "text" not in fields:
            return []
        if last_turn:
            self.sequencer.findings.add(Finding.NO_TURNS)
        return [
            _Draft(
                [self.sequencer.text(fields["text"])],
                0,
                [],
                fields["text"],
                is_document=not self.task.has_head,
            )
        ]

    def _paired(self, fields: shapes.Fields, options: Options) -> list[_Draft]:
        label = [fields.get("margin", 0.0)] if _reads_margin(self.task) else []
        return [self._answered(*self._pair(fields), options, label)] if shapes.is_pair(fields) else []

    def _pair(self, fields: shapes.Fields) -> tuple[Part, list[Part]]:
        prompt, answers = shapes.read_pair(fields)
        if shapes.lacks_prompt(fields, prompt, answers):
            self.sequencer.findings.add(Finding.NO_PROMPT)
        return prompt, answers

    def _answered(self, prompt: Part, answers: list[Part], options: Options, label: list[float]) -> _Draft:
        return _Draft(*self.sequencer.answers(prompt, answers, options), label, prompt)

    def _judged(self, fields: shapes.Fields, options: Options) -> list[_Draft]:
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
        return [self._answered(*completion, options, [float(as_bool(fields["label"]))])]

    def _classified(self, fields: shapes.Fields, options: Options) -> list[_Draft]:
        part = fields.get("text", fields.get("messages", fields.get("input_ids")))
        if part is None:
            return []
        if is_conversation(part):
            sequence = self.sequencer.conversation(part, options)
        elif isinstance(part, list):
            sequence = self.sequencer.token_ids(part, None)
        else:
            sequence = self.sequencer.classifier_text(part)
        return [_Draft([sequence], 0, self.labels.encode(fields.get("label")) if self.labels else [], part)]

    def _fit(self, draft: _Draft) -> tuple[list[Example], Finding | None]:
        """The examples within the length limit, and why tokens or the whole row are left out."""
        sequences, limit, overlong = draft.sequences, self.max_length, self.data.overlong
        if not all(sequences):
            return [], Finding.NO_TOKENS
        if self._lacks_targets(sequences):
            return [], Finding.NO_TARGET
        cut, identical = None, Finding.IDENTICAL if _are_identical(sequences) else None
        if (longest := max(map(len, sequences))) > limit:
            if overlong == "error":
                remedies = "drop, truncate or split" if draft.is_document else "drop or truncate"
                raise RowFault(
                    f"the row has {longest:,} tokens, and data.max_length is {limit:,}. "
                    f"Raise that, or set data.overlong to {remedies}."
                )
            if overlong == "split" and draft.is_document:
                return [
                    Example((piece,), 0, np.empty(0, np.float32)) for piece in _pieces(sequences[0], limit)
                ], None
            if overlong != "truncate":
                return [], Finding.OVERLONG_TEXT if draft.is_document else Finding.OVERLONG
            sequences = [
                TokenSequence(whole.tokens[:limit].copy(), whole.is_target[:limit].copy())
                for whole in sequences
            ]
            if draft.prompt_length >= limit or self._lacks_targets(sequences):
                return [], Finding.ANSWER_CUT_OFF
            cut = Finding.TRUNCATED_TEXT if draft.is_document else Finding.TRUNCATED
            identical = identical or (Finding.IDENTICAL_WHEN_CUT if _are_identical(sequences) else None)
        if identical:
            self.sequencer.findings.add(identical)
        # KTO joins this prompt to another row's answer, whose first token needs one before it.
        prompt_length = max(draft.prompt_length, self.task.rows == "judged")
        return [Example(tuple(sequences), int(prompt_length), np.array(draft.label, np.float32))], cut

    def _lacks_targets(self, sequences: list[TokenSequence]) -> bool:
        return self.sequencer.needs_targets and not all(sequence.is_target.any() for sequence in sequences)


def _pieces(document: TokenSequence, length: int) -> Iterator[TokenSequence]:
    """A piece starts with the last token of the one before, so each token but the first is a target once."""
    for start in range(0, len(document) - 1, length - 1):
        tokens = document.tokens[start : start + length]
        yield TokenSequence(tokens, np.arange(len(tokens)) > 0)


def _fields_not_read(task: TaskSpec) -> set[str]:
    return _UNREAD[task.rows] | (set() if _reads_margin(task) else {"margin"})


def _reads_margin(task: TaskSpec) -> bool:
    return task.has_pairs and task.has_head


def _needs(task: TaskSpec) -> str:
    return f"task={task.name} needs {_NEEDS[task.rows]}"


def _advice(fields: shapes.Fields) -> str:
    has_answer = "messages" in fields or {"prompt", "completion"} <= fields.keys()
    suits = {
        "pair": shapes.is_pair(fields),
        "judged": has_answer and "label" in fields,
        "labelled": "text" in fields and "label" in fields,
        "answer": has_answer,
    }
    kind = next((kind for kind in suits if suits[kind]), None)
    tasks = " or ".join(f"task={task.name}" for task in TASKS.values() if task.rows == kind)
    return (
        f"It suits {tasks}; or rename" if tasks else "Rename"
    ) + " a column with +data.columns.OURS=THEIRS."


def check_options_take_effect(data: DataSettings, task: TaskSpec) -> None:
    if unread := sorted(Columns(data.columns).renames.keys() & _fields_not_read(task)):
        raise NemoLiteError(f"data.columns.{unread[0]} has no effect on task={task.name}: {_needs(task)}.")
    if data.overlong == "split" and (task.rows != "answer" or task.has_head):
        raise NemoLiteError(
            f"data.overlong=split cuts the text rows of SFT. For task={task.name}, use drop or truncate."
        )
    if data.overlong == "split" and data.max_length == 1:
        raise NemoLiteError("data.overlong=split needs a data.max_length of at least 2.")


def resolve_max_length(data: DataSettings, source: ModelSource) -> int:
    context = source.context_length
    if context and data.max_length and data.max_length > context and source.context_is_binding:
        raise NemoLiteError(
            f"data.max_length={data.max_length} is more than the model's context of {context} tokens."
        )
    return data.max_length or context or NO_LIMIT


def _are_identical(sequences: list[TokenSequence]) -> bool:
    return len(sequences) == 2 and np.array_equal(sequences[0].tokens, sequences[1].tokens)
