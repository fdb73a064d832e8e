"""Fill one cache folder: tokenize each split, and keep what the user must be told."""

import datetime
from array import array
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import DataSettings, Settings
from nemo_lite.config.task_specs import TaskSpec
from nemo_lite.data.left_out import LeftOut, left_out_by_source
from nemo_lite.data.rows.table import Rows
from nemo_lite.data.store import StoreWriter
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer
from nemo_lite.data.tokens.drafts import Drafter
from nemo_lite.data.tokens.encoder import RowEncoder
from nemo_lite.data.tokens.labels import LabelEncoder
from nemo_lite.data.tokens.length_limit import resolve_max_length
from nemo_lite.data.tokens.report import REFUSED, Finding, Tally, thinking_advice
from nemo_lite.data.tokens.sequences import SequenceBuilder
from nemo_lite.data.tokens.split import hold_out
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.data.tokens.workers import encode_all
from nemo_lite.hf.source import ModelSource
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
    sources_left_out: list[LeftOut] = field(default_factory=list)
    left_out: dict[int, str] = field(default_factory=dict)  # Why, by row of the split that was added last.
    label_space: LabelSpace | None = None
    has_labels: bool = False
    changes: TokenizerChanges = field(default_factory=TokenizerChanges)

    def check(self, data: DataSettings, is_resumed: bool = False) -> None:
        """Refuse rows that would not train what they say. A run that began on them may still finish."""
        losses = [left_out.refusal(data) for left_out in self.sources_left_out]
        refusals = [*self.refusals, *filter(None, losses)]
        if refusals and not is_resumed:
            raise NemoLiteError(" ".join([*refusals, *self.warnings]))
        self.warnings += refusals


class Builder:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        source: ModelSource,
        template: str | None,
        date: datetime.date,
        conversations: type[ConversationTokenizer] = ConversationTokenizer,
    ) -> None:
        self._conversations = conversations
        self.folder, self.settings, self.source, self.summary = folder, settings, source, Summary()
        self._tokenizer = TextTokenizer(source)
        self._template = ChatTemplate(self._tokenizer, template, settings.data.chat_template_kwargs, date)
        self._stop_ids: set[int] = set()
        self._last_ids: set[int] = set()

    def add(
        self, split: str, rows: Rows, task: TaskSpec, labels: LabelEncoder | None, val_fraction: float = 0
    ) -> None:
        key, data, summary = f"data.{split}", self.settings.data, self.summary
        max_length = resolve_max_length(data, self.source)
        conversations = self._conversations(
            self._template, data.train_on == "last_turn", task.rows == "answer"
        )
        sequencer = SequenceBuilder(conversations, not task.has_head)
        encoder = RowEncoder(Drafter(task, sequencer, labels), max_length, data.overlong)
        writer, tally = StoreWriter(self.folder / split, encoder.record), Tally()
        prompt_hashes, goes_last, starts_row, summary.left_out = array("Q"), array("B"), array("B"), {}
        for encoded in encode_all(key, rows, encoder, data.num_workers):
            writer.append(encoded.arrays)
            tally.merge(encoded.tally)
            summary.left_out |= encoded.left_out
            prompt_hashes.extend(encoded.prompt_hashes)
            goes_last.extend(encoded.goes_last)
            starts_row.extend((~encoded.arrays.records["continues_row"]).tolist())
            self._last_ids |= encoded.last_ids
            if split == "train" and not task.has_head:
                self._stop_ids |= encoded.stop_ids
        if split != "train":  # Only training teaches.
            del tally.counts[Finding.EMPTY_THOUGHT]
        is_of_thoughts = tally.counts.keys() & {Finding.EMPTY_THOUGHT, Finding.THINKING_IS_OFF}
        advice = thinking_advice(self._template.thinking_option) if is_of_thoughts else {}
        findings = tally.describe(len(rows), max_length=max_length, **advice)
        if not goes_last:
            raise NemoLiteError(" ".join([f"{key} has no usable row.", *findings.values(), *rows.notes]))
        summary.warnings += rows.notes
        for finding, line in findings.items():
            (summary.refusals if finding in REFUSED else summary.warnings).append(f"{key}: {line}")
        summary.warnings = list(dict.fromkeys(summary.warnings))
        summary.sources_left_out += left_out_by_source(key, rows, summary.left_out)

        if data.max_rows and (split == "train" or not isinstance(data.max_rows, list)):
            summary.notes.append(f"With data.max_rows={data.max_rows}, {key} has {len(rows):,} rows.")

        order = np.argsort(goes_last, kind="stable")
        parts = {split: order}
        if val_fraction:
            is_first = np.asarray(starts_row, np.bool_)
            held_rows = hold_out(np.asarray(prompt_hashes)[is_first], val_fraction, self.settings.seed)
            held = held_rows[is_first.cumsum() - 1][order]
            parts = {split: order[~held], "val": order[held]}
            summary.notes.append(
                f"{held_rows.sum():,} of the {len(held_rows):,} examples of {key} are held out "
                "for validation."
            )
        writer.finish(parts, rows.source_starts)
        summary.splits |= {name: (f"{split}/{name}.npy", rows.source_names) for name in parts}

    def changes(self, has_head: bool) -> TokenizerChanges:
        needs_pad = has_head and has_tokenizer(self.source)
        pad, pad_id = self._tokenizer.pad_for_head(self._last_ids) if needs_pad else (None, None)
        stop_ids = tuple(sorted(self._stop_ids))
        return TokenizerChanges(self._template.text, stop_ids, pad, pad_id, self._template.options)
