"""The sequences that a row gives for each task, before the length limit applies."""

from dataclasses import dataclass, replace
from typing import Any

import xxhash

from nemo_lite.config.schema import DataSettings
from nemo_lite.config.task_specs import TASKS, TaskSpec
from nemo_lite.data.example import TokenSequence
from nemo_lite.data.prompts import Question, has_answer
from nemo_lite.data.rows.columns import TURN_FIELDS, Columns, looks_like_a_question
from nemo_lite.data.rows.conversations import is_conversation, only_repeats
from nemo_lite.data.rows.fields import Row, as_bool
from nemo_lite.data.rows.token_rows import is_packed
from nemo_lite.data.tokens import shapes
from nemo_lite.data.tokens.chat import Options
from nemo_lite.data.tokens.labels import LabelEncoder
from nemo_lite.data.tokens.report import Finding
from nemo_lite.data.tokens.sequences import SequenceBuilder
from nemo_lite.data.tokens.shapes import Part
from nemo_lite.data.values import RowFault
from nemo_lite.support.errors import NemoLiteError

# The keys of both tables are the kinds of row that tasks read, which `TaskSpec.rows` names.
_NEEDS = {
    "answer": "messages, prompt and completion, text, or input_ids",
    "pair": "chosen and rejected (with or without a prompt), or messages and rejected_response",
    "judged": "prompt, completion and label; messages and label; or chosen and rejected",
    "labelled": "text or messages",
    "prompt": "messages, prompt, query, text or input_ids",
}
_UNREAD = {
    "answer": {"chosen", "rejected", "rejected_response", "label"},
    "pair": {"text", "label", "input_ids"},
    "judged": {"text", "input_ids"},
    "labelled": {"prompt", "chosen", "rejected", "rejected_response"},
    "prompt": set(),  # Rewards may read any column.
}


@dataclass(frozen=True)
class Draft:
    """An example before its length is checked."""

    sequences: list[TokenSequence]  # Two for a pair, and perhaps several for an SFT conversation.
    prompt_length: int
    label: list[float]
    prompt: Part  # The validation split keeps rows with equal prompts on one side.
    parts: list[Part]  # The row's values that went into the sequences.
    goes_last: bool = False  # When KTO splits pairs, the rejected halves follow all the chosen ones.
    is_document: bool = False  # All of it is trained, so `data.overlong=split` can cut it anywhere.

    def times(self, weight: float) -> "Draft":
        weighted = [
            TokenSequence.weighted(each.tokens, each.token_weights * weight) for each in self.sequences
        ]
        return replace(self, sequences=weighted)

    def prompt_hash(self, row_index: int) -> int:
        """Rows with an empty prompt get different hashes, so the validation split may part them."""
        if self.prompt and shapes.is_ids(self.prompt):  # `repr` would take longer than all other work on ids.
            return xxhash.xxh3_64_intdigest(self.sequences[0].tokens[: len(self.prompt)].tobytes())
        return xxhash.xxh3_64_intdigest(repr(self.prompt or row_index).encode())


class Drafter:
    def __init__(self, task: TaskSpec, sequencer: SequenceBuilder, labels: LabelEncoder | None) -> None:
        """`labels` reads a classifier's labels, if the rows have them."""
        self.task, self.sequencer, self.labels = task, sequencer, labels
        self.findings = sequencer.findings

    @property
    def label_width(self) -> int:
        if self.labels:
            return self.labels.width
        return 1 if self.task.rows == "judged" or _reads_margin(self.task) else 0

    def drafts(self, row: Row) -> list[Draft]:
        fields, task = row.fields, self.task
        options, rendered_before = shapes.template_options(fields), self.sequencer.rendered_count
        readers = {
            "answer": self._answer_drafts,
            "pair": self._pair_drafts,
            "judged": self._kto_drafts,
            "labelled": self._classifier_drafts,
            "prompt": self._prompt_drafts,
        }
        if not (drafts := readers[task.rows](fields, options)):
            present = ", ".join(str(name) for name, value in row.original.items() if value is not None)
            raise RowFault(f"{_needs(task)}, but the row has {present or 'no values'}. {_advice(fields)}")
        # A user who forgot task=kto would teach the bad answers too.
        if task.rows == "answer" and not task.has_head and "label" in fields and "input_ids" not in fields:
            is_false = str(fields["label"]).casefold() == "false" and not drafts[0].is_document
            self.findings.add(Finding.UNDESIRABLE if is_false else Finding.LABEL_UNREAD)
        if Finding.NO_PROMPT in self.findings and any(map(looks_like_a_question, row.original)):
            self.findings.remove(Finding.NO_PROMPT)
            self.findings.add(Finding.PROMPT_UNREAD)
        if "input_ids" in fields and is_packed(row.original):
            self.findings.add(Finding.PACKED)
        if task.rows != "prompt" and any(not _is_read(name, fields, drafts) for name in row.renamed):
            self.findings.add(Finding.RENAME_UNREAD)
        if (options or self.sequencer.template.options) and self.sequencer.rendered_count == rendered_before:
            self.findings.add(Finding.NO_TEMPLATE)
        if task.rows not in ("answer", "prompt") and any(map(_has_weighted_turn, fields.values())):
            raise RowFault(f"a message's weight must be 0 or 1 for task={task.name}. Only SFT takes others")
        return [draft.times(fields["weight"]) for draft in drafts] if "weight" in fields else drafts

    def unread_fields(self, fields: shapes.Fields, drafts: list[Draft]) -> list[str]:
        """The fields that went into no draft. A `text` is not named, as it mostly renders the others."""
        names = _fields_not_read(self.task) & fields.keys() - {"text", "prompt"}
        if self.task.rows == "answer":  # For SFT, an unread label has a warning of its own.
            names -= {"label"}
        read = [part for draft in drafts for part in draft.parts]
        return [f"the field {name!r}, which task={self.task.name} does not use" for name in sorted(names)] + [
            f"the field {name!r}, as task={self.task.name} reads other fields of the row"
            for name in ("messages", "prompt", "completion")
            if name in fields and not only_repeats(fields[name], read)
        ]

    def _answer_drafts(self, fields: shapes.Fields, options: Options) -> list[Draft]:
        last_turn = self.sequencer.conversations.last_turn
        if completion := shapes.read_completion(fields):
            return [self._answered(*completion, options, [])]
        if messages := fields.get("messages"):
            self._note_empty(messages)
            sequences = self.sequencer.conversation(messages, options)
            return [Draft(sequences, 0, [], shapes.first_prompt(messages, last_turn), [messages])]
        if (ids := fields.get("input_ids")) is not None:
            sequence = self.sequencer.token_ids(ids, None if self.task.has_head else fields.get("label"))
            # Rows with the same tokens before their first target have the same prompt.
            first_target = int(sequence.is_target.argmax()) if ids else 0
            prompt = ids[:first_target] if first_target > 1 else ids
            return [Draft([sequence], 0, [], prompt, [ids], is_document=bool(sequence.is_target[1:].all()))]
        if "text" not in fields:
            return []
        if last_turn:
            self.findings.add(Finding.NO_TURNS)
        text = fields["text"]
        return [Draft([self.sequencer.text(text)], 0, [], text, [text], is_document=not self.task.has_head)]

    def _pair_drafts(self, fields: shapes.Fields, options: Options) -> list[Draft]:
        label = [fields.get("margin", 0.0)] if _reads_margin(self.task) else []
        return [self._answered(*self._read_pair(fields), options, label)] if shapes.is_pair(fields) else []

    def _read_pair(self, fields: shapes.Fields) -> tuple[Part, list[Part]]:
        prompt, answers = shapes.read_pair(fields)
        if shapes.lacks_prompt(fields, prompt, answers):
            self.findings.add(Finding.NO_PROMPT)
        return prompt, answers

    def _answered(self, prompt: Part, answers: list[Part], options: Options, label: list[float]) -> Draft:
        self._note_empty(*answers)
        return Draft(*self.sequencer.answers(prompt, answers, options), label, prompt, [prompt, *answers])

    def _note_empty(self, *answers: Any) -> None:
        for answer in answers:
            if is_conversation(answer):
                turns = (each for each in answer if each["role"] == "assistant" and each.get("weight", 1))
                is_empty = not all(map(has_answer, turns))
            else:
                is_empty = isinstance(answer, str) and not answer.strip()
            if is_empty:
                self.findings.add(Finding.EMPTY_ANSWER)

    def _kto_drafts(self, fields: shapes.Fields, options: Options) -> list[Draft]:
        completion = shapes.read_completion(fields)
        if shapes.is_pair(fields) and not (completion and "label" in fields):
            prompt, answers = self._read_pair(fields)
            if answers[0] == answers[1]:
                self.findings.add(Finding.IDENTICAL)
            chosen = self._answered(prompt, answers[:1], options, [1.0])
            rejected = self._answered(prompt, answers[1:], options, [0.0])
            return [chosen, replace(rejected, goes_last=True)]
        if "label" not in fields or not (completion or "messages" in fields):
            return []
        if completion is None:
            prompt, answer = shapes.split_last_turn(fields["messages"])
            completion = prompt, [answer]
        return [self._answered(*completion, options, [float(as_bool(fields["label"]))])]

    def _prompt_drafts(self, fields: shapes.Fields, options: Options) -> list[Draft]:
        prompt = Question.of(fields).prompt
        sequence = self.sequencer.prompt(prompt, options)
        return [Draft([sequence], len(sequence), [], prompt, list(fields.values()))]

    def _classifier_drafts(self, fields: shapes.Fields, options: Options) -> list[Draft]:
        part = fields.get("text", fields.get("messages", fields.get("input_ids")))
        if part is None:
            return []
        if is_conversation(part):
            [sequence] = self.sequencer.conversation(part, options)
        else:
            ids = self.sequencer.tokenizer.classifier_ids(part) if isinstance(part, str) else part
            sequence = self.sequencer.token_ids(ids, None)
        label = self.labels.encode(fields.get("label")) if self.labels else []
        return [Draft([sequence], 0, label, part, [part])]


def check_renames_are_read(data: DataSettings, task: TaskSpec) -> None:
    if unread := sorted(Columns(data.columns).renames.keys() & _fields_not_read(task)):
        raise NemoLiteError(f"data.columns.{unread[0]} has no effect on task={task.name}: {_needs(task)}.")


def _is_read(name: str, fields: shapes.Fields, drafts: list[Draft]) -> bool:
    """Whether the row's value for a renamed field went into its drafts."""
    if name in ("chosen", "rejected"):
        return fields.keys() >= {"chosen", "rejected"}
    if name == "label":  # KTO makes two drafts of a pair, and labels them itself.
        return len(drafts) == 1
    if name in ("messages", "text", *TURN_FIELDS) and name in fields:
        return only_repeats(fields[name], [part for draft in drafts for part in draft.parts])
    return name in fields


def _fields_not_read(task: TaskSpec) -> set[str]:
    reads = {"margin": _reads_margin(task), "weight": task.rows == "answer" and not task.has_head}
    return _UNREAD[task.rows] | {name for name in reads if not reads[name]}


def _has_weighted_turn(value: Any) -> bool:
    return is_conversation(value) and any(message.get("weight", 1) not in (0, 1) for message in value)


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
    rename = "a column with +data.columns.OURS=THEIRS."
    return f"It suits {tasks}; or rename {rename}" if tasks else f"Rename {rename}"
