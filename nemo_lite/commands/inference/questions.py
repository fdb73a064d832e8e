"""The rows of `data.test` as prompts to generate from."""

from dataclasses import dataclass

from nemo_lite.config.schema import Settings
from nemo_lite.data.bad_rows import BadRow, check_bad_rows
from nemo_lite.data.left_out import check_left_out
from nemo_lite.data.prompts import Prompter, Question
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.fields import Row
from nemo_lite.data.rows.table import Rows
from nemo_lite.data.tokens.dropped import check_writes_tools
from nemo_lite.data.values import FAULTS, RowFault, cause_of
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

AS_QUERY = "+data.columns.query=YOUR_COLUMN makes each prompt a user's message."


@dataclass(frozen=True)
class Questions:
    """Each dict is keyed by the row's index. A row that is left out has no tokens."""

    rows: Rows
    tokens: dict[int, list[int]]
    left_out: dict[int, str]
    answers: dict[int, Message]
    conversations: dict[int, object]  # This holds the tools of each row that is a conversation.

    @classmethod
    def read(cls, rows: Rows, prompter: Prompter, settings: Settings) -> "Questions":
        questions, bad = cls(rows, {}, {}, {}, {}), []
        for index, row in enumerate(rows.with_faults()):
            try:
                questions._add(index, row, prompter, settings.data.overlong)
            except FAULTS as fault:
                bad.append(BadRow("data.test", index, row.place, cause_of(fault)))
        warnings = check_bad_rows(bad, settings) + rows.notes + questions._losses()
        questions.left_out.update({each.row: each.reason for each in bad})
        check_left_out("data.test", rows, questions.left_out, settings.data)
        for warning in warnings:
            console.warn(warning)
        if not questions.tokens:
            raise NemoLiteError("data.test has no usable row.")
        if not questions.conversations and prompter.tokenizer.pretrained.chat_template:
            console.info(
                f"The prompts are plain text, so they are continued with no chat template. {AS_QUERY}"
            )
        return questions

    def _add(self, index: int, row: Row, prompter: Prompter, overlong: str) -> None:
        if row.fault:
            raise RowFault(row.fault)
        question, limit = Question.of(row.fields), min(prompter.max_length, prompter.context - 1)
        tokens = prompter.encode(question.prompt, question.options)
        if is_conversation(question.prompt):
            check_writes_tools(prompter.template, question.prompt, question.options)
        if len(tokens) > limit and overlong == "error":
            raise RowFault(f"the prompt has {len(tokens):,} tokens, and at most {limit:,} are allowed")
        if (answer := prompter.answer(question)) is not None:
            self.answers[index] = answer
        if not tokens:
            self.left_out[index] = "left out for having an empty prompt"
        elif len(tokens) > limit:
            self.left_out[index] = f"left out for having a prompt of more than {limit} tokens"
        else:
            self.tokens[index] = tokens
        if is_conversation(question.prompt):
            self.conversations[index] = question.options.get("tools")

    def _losses(self) -> list[str]:
        lines = []
        for reason in dict.fromkeys(self.left_out.values()):
            indices = [index for index, why in self.left_out.items() if why == reason]
            first = self.rows[indices[0]].place
            lines.append(f"data.test: {len(indices):,} of {len(self.rows):,} rows {reason}. First: {first}.")
        return lines
