"""Fill one cache folder: tokenize each split, and keep what the user must be told."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import TaskSpec
from nemo_lite.data import bad_rows
from nemo_lite.data.bad_rows import BadRow
from nemo_lite.data.left_out import LeftOut, left_out_by_source
from nemo_lite.data.rows.table import Rows
from nemo_lite.data.store import StoreWriter
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer
from nemo_lite.data.tokens.drafts import Drafter
from nemo_lite.data.tokens.encoder import RowEncoder
from nemo_lite.data.tokens.labels import LabelEncoder
from nemo_lite.data.tokens.length_limit import context_of, resolve_max_length
from nemo_lite.data.tokens.repeats import RowHashes
from nemo_lite.data.tokens.report import REFUSED, Finding, Tally, thinking_advice
from nemo_lite.data.tokens.sequences import SequenceBuilder
from nemo_lite.data.tokens.split import hold_out
from nemo_lite.data.tokens.workers import encode_all
from nemo_lite.hf.tokenizer import TokenizerChanges, has_tokenizer
from nemo_lite.support.errors import NemoLiteError


@dataclass
class Summary:
    """What is kept beside the tokens, so that a later run need not read the rows."""

    # Each split's file, relative to the folder, and the names of its sources.
    splits: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    bad_rows: list[BadRow] = field(default_factory=list)  # With the rows that the refusals count.
    sources_left_out: list[LeftOut] = field(default_factory=list)
    # The reason for each row that is left out, by its number in the split that was added last.
    left_out: dict[int, str] = field(default_factory=dict)
    label_space: LabelSpace | None = None
    has_labels: bool = False
    changes: TokenizerChanges = field(default_factory=TokenizerChanges)

    def check(self, settings: Settings, is_resumed: bool = False) -> None:
        """Refuse rows that would be trained wrongly. A resumed run only warns, so that it can finish."""
        losses = [left_out.refusal(settings.data) for left_out in self.sources_left_out]
        refusals = [*self.refusals, *filter(None, losses)]
        if self.bad_rows and settings.data.bad_rows == "skip":
            self.warnings.append(bad_rows.describe(self.bad_rows, settings))
        if refusals and not is_resumed:
            listed = [bad_rows.listing(self.bad_rows, settings)] if self.refusals else []
            raise NemoLiteError(" ".join([*refusals, *self.warnings, *listed]))
        self.warnings += refusals


@dataclass
class Builder:
    folder: Path
    settings: Settings
    template: ChatTemplate
    conversation_tokenizer: type[ConversationTokenizer] = ConversationTokenizer
    summary: Summary = field(default_factory=Summary)
    _stop_ids: set[int] = field(default_factory=set)
    _last_ids: set[int] = field(default_factory=set)
    _has_faults: bool = False
    _trained: RowHashes | None = None

    def add(
        self, split: str, rows: Rows, task: TaskSpec, labels: LabelEncoder | None, val_fraction: float = 0
    ) -> None:
        key, data, summary = f"data.{split}", self.settings.data, self.summary
        max_length = resolve_max_length(data, self.template.tokenizer.source)
        last_turn, may_split = data.train_on == "last_turn", task.rows == "answer"
        conversations = self.conversation_tokenizer(self.template, last_turn, may_split)
        sequencer = SequenceBuilder(conversations, not task.has_head and task.rows != "prompt")
        if task.rows == "prompt":  # The context must hold a token of the reply too.
            max_length = min(max_length, context_of(data, self.template.tokenizer.source) - 1)
        encoder = RowEncoder(
            Drafter(task, sequencer, labels), max_length, data.overlong, data.bad_rows == "skip"
        )
        writer, tally = StoreWriter(self.folder / split, encoder.record), Tally()
        for arrays, of_chunk in encode_all(key, rows, encoder, data.num_workers):
            writer.append(arrays)
            tally.merge(of_chunk)
        self._last_ids |= tally.last_ids
        if split == "train" and not task.has_head:
            self._stop_ids = tally.stop_ids
        if split != "train":  # An empty thought does harm only where it is trained.
            del tally.counts[Finding.EMPTY_THOUGHT]
        seen = {*tally.counts, *(finding for _, finding in tally.refused.values())}
        is_about_thinking = seen & {Finding.EMPTY_THOUGHT, Finding.THINKING_IS_OFF}
        advice = thinking_advice(self.template.thinking_option) if is_about_thinking else {}
        findings = tally.describe(len(rows), max_length=max_length, **advice)
        self._note_bad_rows(key, tally, advice)
        if not writer.token_count:
            listed = [bad_rows.describe(summary.bad_rows, self.settings)] if summary.bad_rows else []
            raise NemoLiteError(
                " ".join([f"{key} has no usable row.", *findings.values(), *rows.notes, *listed])
            )
        summary.warnings += rows.notes
        for finding, line in findings.items():
            told = summary.notes if finding is Finding.EMPTY_ANSWER else summary.warnings
            (summary.refusals if finding in REFUSED else told).append(f"{key}: {line}")
        summary.warnings = list(dict.fromkeys(summary.warnings))
        lost = {row: why for row, why in summary.left_out.items() if why != Finding.NO_WINNER.value}
        summary.sources_left_out += left_out_by_source(key, rows, lost)

        if data.max_rows and (split == "train" or not isinstance(data.max_rows, list)):
            summary.notes.append(f"With data.max_rows={data.max_rows}, {key} has {len(rows):,} rows.")

        records = writer.finish()
        order = np.argsort(records["goes_last"], kind="stable")
        parts = {split: order}
        if val_fraction and not self._must_stop:
            is_first = ~records["continues_row"]
            held_rows = hold_out(records["prompt_hash"][is_first], val_fraction, self.settings.seed)
            held = held_rows[is_first.cumsum() - 1][order]
            parts = {split: order[~held], "val": order[held]}
            summary.notes.append(
                f"{held_rows.sum():,} of the {len(held_rows):,} examples of {key} are held out "
                "for validation."
            )
        summary.notes += (hashes := RowHashes.of(records)).duplicates(key, rows)
        if split == "train":
            self._trained = RowHashes.of(records[np.sort(parts[split])])
        elif self._trained is not None:
            summary.notes += hashes.overlap(key, rows, self._trained)
        for name, chosen in parts.items():
            writer.write_split(name, records[chosen], rows.source_starts)
            summary.splits[name] = f"{split}/{name}.npy", rows.source_names

    def check_faults(self) -> None:
        """Call it once all splits are added, so that one error names the bad rows of all."""
        if self._must_stop:
            bad_rows.check_bad_rows(self.summary.bad_rows, self.settings)

    @property
    def _must_stop(self) -> bool:
        return self._has_faults and self.settings.data.bad_rows == "error"

    def _note_bad_rows(self, key: str, tally: Tally, advice: dict[str, str]) -> None:
        refused = {
            row: (place, f"one of the rows {finding.value.format(**advice)}")
            for row, (place, finding) in tally.refused.items()
        }
        bad = [BadRow(key, row, *each) for row, each in sorted((tally.faults | refused).items())]
        self._has_faults |= bool(tally.faults)
        self.summary.bad_rows += bad
        skipped = bad if self.settings.data.bad_rows == "skip" else []
        self.summary.left_out = tally.left_out | {each.row: each.reason for each in skipped}

    def changes(self, has_head: bool) -> TokenizerChanges:
        template, tokenizer = self.template, self.template.tokenizer
        needs_pad = has_head and has_tokenizer(tokenizer.source)
        pad, pad_id = tokenizer.pad_for_head(self._last_ids) if needs_pad else (None, None)
        return TokenizerChanges(template.text, tuple(sorted(self._stop_ids)), pad, pad_id, template.options)
