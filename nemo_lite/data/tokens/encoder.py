"""Turn a range of rows into examples within the length limit, and count what is lost on the way."""

from dataclasses import dataclass, field

import numpy as np

from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.rows.table import Rows
from nemo_lite.data.store import ExampleArrays, record_type
from nemo_lite.data.tokens.drafts import Draft, Drafter
from nemo_lite.data.tokens.length_limit import pieces
from nemo_lite.data.tokens.report import Finding, Tally
from nemo_lite.data.values import RowFault, at


@dataclass
class EncodedRows:
    arrays: ExampleArrays
    # These two have one entry for each example.
    prompt_hashes: list[int] = field(default_factory=list)
    goes_last: list[bool] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    left_out: dict[int, str] = field(default_factory=dict)  # Why a row gave no example, by its number.
    stop_ids: set[int] = field(default_factory=set)  # The tokens that ended a trained answer.
    last_ids: set[int] = field(default_factory=set)  # The tokens that ended a sequence.


class RowEncoder:
    def __init__(self, drafter: Drafter, max_length: int, overlong: str) -> None:
        self.drafter, self.sequencer = drafter, drafter.sequencer
        self.max_length, self.overlong = max_length, overlong
        self.record = record_type(2 if drafter.task.has_pairs else 1, drafter.label_width)

    def encode(self, rows: Rows, start: int, stop: int) -> EncodedRows:
        examples, source_rows = [], []
        result = EncodedRows(ExampleArrays.of([], [], self.record))
        findings = self.sequencer.findings
        for index, row in enumerate(rows.slice(start, stop), start):
            with at(row.place):
                drafts = [] if row.lacks_answer else self.drafter.drafts(row)
                if row.lacks_answer:
                    findings.add(Finding.NO_ANSWER)
                    result.left_out[index] = Finding.NO_ANSWER.value
                for draft in drafts:
                    fitted, finding = self._fit(draft)
                    _count_tokens(draft, fitted, finding, result.tally)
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
            for name in row.unread + (self.drafter.unread_fields(row.fields, drafts) if drafts else []):
                result.tally.unread.setdefault(name, row.place)
            while findings:
                result.tally.add(findings.pop(), [row.place])
        result.arrays = ExampleArrays.of(examples, source_rows, self.record)
        result.stop_ids = self.sequencer.stop_ids.copy()
        self.sequencer.stop_ids.clear()
        return result

    def _fit(self, draft: Draft) -> tuple[list[Example], Finding | None]:
        """The examples within the length limit, and why tokens or the whole row are left out."""
        sequences, limit, overlong = draft.sequences, self.max_length, self.overlong
        if not all(sequences):
            return [], Finding.NO_TOKENS
        if self._lacks_targets(sequences):
            return [], Finding.NO_TARGET
        is_pair = self.drafter.task.has_pairs
        cut, identical = None, Finding.IDENTICAL if is_pair and _are_identical(sequences) else None
        if (longest := max(map(len, sequences))) > limit:
            if overlong == "error":
                remedies = "drop, truncate or split" if draft.is_document else "drop or truncate"
                raise RowFault(
                    f"the row has {longest:,} tokens, and data.max_length is {limit:,}. "
                    f"Raise that, or set data.overlong to {remedies}."
                )
            if overlong == "split" and draft.is_document:
                no_label = np.empty(0, np.float32)
                return [Example((piece,), 0, no_label) for piece in pieces(sequences[0], limit)], None
            if overlong != "truncate":
                return [], Finding.OVERLONG_TEXT if draft.is_document else Finding.OVERLONG
            sequences = [sequence.part(0, limit) for sequence in sequences]
            if not is_pair:  # A conversation keeps the turns that start within the limit.
                sequences = [each for each in sequences if each.is_target.any()] or sequences
            if draft.prompt_length >= limit or self._lacks_targets(sequences):
                return [], Finding.ANSWER_CUT_OFF
            cut = Finding.TRUNCATED_TEXT if draft.is_document else Finding.TRUNCATED
            if is_pair and _are_identical(sequences):
                identical = identical or Finding.IDENTICAL_WHEN_CUT
        if identical:
            self.sequencer.findings.add(identical)
        # KTO joins this prompt to another row's answer, whose first token needs one before it.
        prompt_length = max(draft.prompt_length, self.drafter.task.rows == "judged")
        label = np.array(draft.label, np.float32)
        groups = [tuple(sequences)] if is_pair else [(sequence,) for sequence in sequences]
        return [Example(each, int(prompt_length), label, index > 0) for index, each in enumerate(groups)], cut

    def _lacks_targets(self, sequences: list[TokenSequence]) -> bool:
        return self.sequencer.needs_targets and not all(sequence.is_target.any() for sequence in sequences)


def _count_tokens(draft: Draft, fitted: list[Example], finding: Finding | None, tally: Tally) -> None:
    whole = sum(map(len, draft.sequences))
    tally.tokens += whole
    if finding:
        kept = sum(len(sequence) for example in fitted for sequence in example.sequences)
        tally.lost_tokens[finding] += whole - kept


def _are_identical(sequences: list[TokenSequence]) -> bool:
    return np.array_equal(sequences[0].tokens, sequences[1].tokens)
