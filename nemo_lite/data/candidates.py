"""Best-of-N: each of a row's candidate answers becomes a row of its own, for a reward model to score."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import REWARD
from nemo_lite.data.prediction import PredictionData
from nemo_lite.data.prompts import Prompter, Question, has_answer
from nemo_lite.data.replies import ReplyParser
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.table import Row, Rows, read_rows
from nemo_lite.data.store import Examples
from nemo_lite.data.token_cache import sources_by_split
from nemo_lite.data.tokens import labels
from nemo_lite.data.tokens.build import Builder
from nemo_lite.data.tokens.length_limit import check_overlong
from nemo_lite.data.values import FAULTS, RowFault, cause_of
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError


class RowCandidates(NamedTuple):
    texts: list[str]  # As they were written.
    messages: list[Message | None]  # The texts, parsed. One that is only a thought has no message.
    finish_reasons: list[str | None]
    answer: Message | None  # The row's own, which is held out.


@dataclass(frozen=True)
class Candidates:
    rows: Rows
    of_rows: list[RowCandidates]
    scored: PredictionData  # It has one row for each message, in order.


class _CandidateRows(Rows):
    def __init__(self, rows: list[Row], notes: list[str]) -> None:
        super().__init__(notes)
        self._rows = rows
        self._starts.append(len(rows))
        self.source_names, self.source_starts = ["candidates"], [0]

    def with_faults(self, start: int = 0, stop: int | None = None) -> Iterator[Row]:
        return iter(self._rows[start:stop])


def prepare_candidates(
    settings: Settings, source: ModelSource, date: datetime.date, scratch: Path
) -> Candidates:
    """The tokens go to `scratch` and not to the cache, as generated answers are seldom scored twice."""
    columns = dict(settings.data.columns)
    column, data = columns.pop("candidates"), settings.data.model_copy(update={"columns": columns})
    head = labels.head_of(source)
    if head is None or head.problem_type is not None or len(head.names) != 1:
        raise NemoLiteError(f"data.columns.candidates needs a reward model, and {source.name} is none.")
    if not data.test:
        raise NemoLiteError("Set data.test to the rows to predict.")
    prompter, each_candidate = Prompter(source, data, date), []
    found: list[RowCandidates] = []
    check_overlong(data, REWARD, prompter.max_length)
    rows = read_rows(sources_by_split(data, {"test": data.test})["test"], data, settings.cache_path)
    for row in rows.with_faults():
        try:
            if row.fault:
                raise RowFault(row.fault)
            question = Question.of(row.fields)
            parser, texts = _parser_for(question), _texts(row, str(column))
            messages = [_message(text, question, parser) for text in texts]
            reasons = _finish_reasons(row, str(column), len(texts))
            found.append(RowCandidates(texts, messages, reasons, prompter.answer(question, parser)))
        except FAULTS as fault:  # The row goes on as one bad candidate, to be reported with the others.
            found.append(RowCandidates([""], [{"content": ""}], [None], None))
            each_candidate.append(Row(row.place, {}, {}, fault=cause_of(fault)))
            continue
        options: dict[str, Any] = {
            name: row.fields[name] for name in ("tools", "chat_template_kwargs") if name in row.fields
        }
        for number, message in enumerate(messages, 1):
            if message is None:
                continue
            completion = [message] if is_conversation(question.prompt) else message["content"]
            fields: dict[str, Any] = {"prompt": question.prompt, "completion": completion, **options}
            each_candidate.append(Row(f"{row.place}, candidate {number}", fields, fields))

    builder = Builder(scratch, settings.model_copy(update={"data": data}), prompter.template)
    scored_rows, summary = _CandidateRows(each_candidate, rows.notes), builder.summary
    builder.add("test", scored_rows, replace(REWARD, rows="answer"), None)
    builder.check_faults()
    summary.check(settings)
    examples = Examples(scratch / summary.splits["test"][0])
    scored = PredictionData.of(scored_rows, examples, summary, head, prompter.max_length)
    return Candidates(rows, found, scored)


def _parser_for(question: Question) -> ReplyParser:
    """A candidate has the markup of the model that wrote it, whose template is not known here."""
    has_call = isinstance(question.answer, dict) and "tool_calls" in question.answer
    if has_call or question.options.get("tools"):
        return ReplyParser()
    return ReplyParser(calls=(), has_bare_calls=False)


def _message(text: str, question: Question, parser: ReplyParser) -> Message | None:
    if not is_conversation(question.prompt):
        return {"content": text}
    message = parser.parse(text, tools=question.options.get("tools"))
    return message if has_answer(message) or not text.strip() else None


def _texts(row: Row, column: str) -> list[str]:
    if column not in row.original:
        raise RowFault(f"data.columns.candidates names {column!r}, but the row has {', '.join(row.original)}")
    value = row.original[column]
    texts = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise RowFault(f"the candidates in {column!r} must be a text or a list of texts")
    return texts


def _finish_reasons(row: Row, column: str, count: int) -> list[str | None]:
    """`predict` writes them beside its replies. They say nothing of another column."""
    written = row.original.get("finish_reason")
    reasons = written if isinstance(written, list) else [written]
    are_theirs = column.endswith("prediction") or "prediction" not in row.original
    return reasons if are_theirs and len(reasons) == count else [None] * count
