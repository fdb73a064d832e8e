"""Turn a range of rows into examples within the length limit, and count what is lost on the way."""

import numpy as np

from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.rows.table import Rows
from nemo_lite.data.store import ExampleArrays, Origin, record_type
from nemo_lite.data.tokens.drafts import Draft, Drafter
from nemo_lite.data.tokens.length_limit import pieces
from nemo_lite.data.tokens.report import REFUSED, Finding, Tally
from nemo_lite.data.values import FAULTS, RowFault, cause_of


class RowEncoder:
    def __init__(self, drafter: Drafter, max_length: int, overlong: str, skips_bad_rows: bool) -> None:
        self.drafter, self.sequencer = drafter, drafter.sequencer
        self.max_length, self.overlong, self.skips_bad_rows = max_length, overlong, skips_bad_rows
        self.record = record_type(2 if drafter.task.has_pairs else 1, drafter.label_width)

    def encode(self, rows: Rows, chunk: range) -> tuple[ExampleArrays, Tally]:
        examples, tally, findings = [], Tally(), self.sequencer.findings
        for index, row in zip(chunk, rows.with_faults(chunk.start, chunk.stop), strict=True):
            findings.clear()
            if row.lacks_answer:
                reason = Finding.NO_WINNER if row.has_no_winner else Finding.NO_ANSWER
                tally.add(reason, [row.place])
                tally.left_out[index] = reason.value
                continue
            try:
                if row.fault:
                    raise RowFault(row.fault)
                drafts = self.drafter.drafts(row)
                fits = list(map(self._fit, drafts))
            except FAULTS as fault:
                tally.faults[index] = row.place, cause_of(fault)
                continue
            if refused := findings & REFUSED:
                tally.refused[index] = row.place, min(refused, key=lambda each: each.name)
                if self.skips_bad_rows:
                    continue
            for draft, (fitted, finding) in zip(drafts, fits, strict=True):
                tally.tokens += (whole := sum(map(len, draft.sequences)))
                if finding:
                    findings.add(finding)
                    kept = sum(len(sequence) for example in fitted for sequence in example.sequences)
                    tally.lost_tokens[finding] += whole - kept
                if finding and not fitted:
                    tally.left_out[index] = finding.value.format(max_length=self.max_length)
                    continue
                origin = Origin(index, draft.prompt_hash(index), draft.goes_last)
                examples += [(example, origin) for example in fitted]
                tally.last_ids.update(int(sequence.tokens[-1]) for sequence in fitted[-1].sequences)
            for name in row.unread + self.drafter.unread_fields(row.fields, drafts):
                tally.unread.setdefault(name, row.place)
            for each in findings:
                tally.add(each, [row.place])
        tally.stop_ids |= self.sequencer.stop_ids
        return ExampleArrays.of(examples, self.record), tally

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
        # KTO joins this prompt to another row's answer, so it must have at least one token.
        prompt_length = max(draft.prompt_length, self.drafter.task.rows == "judged")
        label = np.array(draft.label, np.float32)
        groups = [tuple(sequences)] if is_pair else [(sequence,) for sequence in sequences]
        return [Example(each, int(prompt_length), label, index > 0) for index, each in enumerate(groups)], cut

    def _lacks_targets(self, sequences: list[TokenSequence]) -> bool:
        return self.sequencer.needs_targets and not all(sequence.is_target.any() for sequence in sequences)


def _are_identical(sequences: list[TokenSequence]) -> bool:
    return np.array_equal(sequences[0].tokens, sequences[1].tokens)
