"""Which examples a row gives for each task, and what happens to a row that is too long."""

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
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.task_specs import TASKS, TaskSpec

_NEEDS = {
    "answer": "messages, prompt and completion, or text",
    "pair": "chosen and rejected (with or without a prompt), or messages and rejected_response",
    "judged": "prompt, completion and label; messages and label; or chosen and rejected",
    "labelled": "text or messages",
}
_UNREAD = {
    "answer": {"chosen", "rejected", "rejected_response", "label", "margin"},
    "pair": {"text", "label"},
    "judged": {"text", "margin"},
    "labelled": {"prompt", "chosen", "rejected", "rejected_response", "margin"},
}


@dataclass(frozen=True)
class _Draft:
    """An example before its length is checked."""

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
                    if isinstance(example := self._fit(draft), Finding):
                        findings.add(example)
                        result.left_out[index] = example.value.format(max_length=self.max_length)
                        continue
                    examples.append(example)
                    source_rows.append(index)
                    result.prompt_hashes.append(draft.prompt_hash(index))
                    result.goes_last.append(draft.goes_last)
                    result.last_ids.update(int(sequence.tokens[-1]) for sequence in example.sequences)
            while findings:
                result.tally.add(findings.pop(), [row.place])
        result.arrays = ExampleArrays.of(examples, source_rows, self.record)
        result.stop_ids, self.sequencer.stop_ids = self.sequencer.stop_ids, set()
        return result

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
        if self.task.rows == "answer" and not self.task.has_head and "label" in fields:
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
        part = fields.get("text", fields.get("messages"))
        if part is None:
            return []
        if is_conversation(part):
            sequence = self.sequencer.conversation(part, options)
        else:
            sequence = self.sequencer.classifier_text(part)
        return [_Draft([sequence], 0, self.labels.encode(fields.get("label")) if self.labels else [], part)]

    def _fit(self, draft: _Draft) -> Example | Finding:
        """The example within the length limit, or the reason why it is left out."""
        sequences, findings, limit = draft.sequences, self.sequencer.findings, self.max_length
        if not all(sequences):
            return Finding.NO_TOKENS
        if self._lacks_targets(sequences):
            return Finding.NO_TARGET
        identical = Finding.IDENTICAL if _are_identical(sequences) else None
        if (longest := max(map(len, sequences))) > limit:
            if self.data.overlong == "error":
                raise RowFault(
                    f"the row has {longest:,} tokens, and data.max_length is {limit:,}. "
                    "Raise that, or set data.overlong to drop or truncate."
                )
            if self.data.overlong == "drop":
                return Finding.OVERLONG
            sequences = [TokenSequence(whole.tokens[:limit], whole.is_target[:limit]) for whole in sequences]
            if draft.prompt_length >= limit or self._lacks_targets(sequences):
                return Finding.ANSWER_CUT_OFF
            findings.add(Finding.TRUNCATED)
            identical = identical or (Finding.IDENTICAL_WHEN_CUT if _are_identical(sequences) else None)
        if identical:
            findings.add(identical)
        # KTO joins this prompt to another row's answer, whose first token needs one before it.
        prompt_length = max(draft.prompt_length, self.task.rows == "judged")
        return Example(tuple(sequences), int(prompt_length), np.array(draft.label, np.float32))

    def _lacks_targets(self, sequences: list[TokenSequence]) -> bool:
        return self.sequencer.needs_targets and not all(sequence.is_target.any() for sequence in sequences)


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


def check_renames_are_read(data: DataSettings, task: TaskSpec) -> None:
    for ours in Columns(data.columns).renames:
        if ours in _UNREAD[task.rows] or (ours == "margin" and not _reads_margin(task)):
            raise NemoLiteError(f"data.columns.{ours} has no effect on task={task.name}: {_needs(task)}.")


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
