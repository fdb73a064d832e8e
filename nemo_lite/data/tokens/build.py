"""Fill one cache folder: tokenize each split, and keep what the user must be told."""

import datetime
from array import array
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nemo_lite.config.schema import Settings
from nemo_lite.data.rows import Rows
from nemo_lite.data.store import StoreWriter
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.encoder import Kind, RowEncoder, resolve_max_length
from nemo_lite.data.tokens.labels import LabelEncoder
from nemo_lite.data.tokens.report import Tally
from nemo_lite.data.tokens.sequences import Sequencer
from nemo_lite.data.tokens.split import hold_out
from nemo_lite.data.tokens.tokenizer import Vocabulary
from nemo_lite.data.tokens.workers import encode_all
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import TokenizerChanges, has_tokenizer
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.task_specs.labels import LabelSpace


@dataclass
class Builder:
    folder: Path
    settings: Settings
    source: ModelSource
    chat_template: str | None
    date: datetime.date
    splits: dict[str, str] = field(default_factory=dict)  # each split's file, relative to the folder
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: dict[int, str] = field(default_factory=dict)  # why, by row of the split added last
    _stop_ids: set[int] = field(default_factory=set)
    _last_ids: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._vocabulary = Vocabulary(self.source)
        options = self.settings.data.chat_template_kwargs
        self._template = ChatTemplate(self._vocabulary, self.chat_template, options, self.date)

    def add(
        self, split: str, rows: Rows, kind: Kind, labels: LabelEncoder | None, val_fraction: float = 0
    ) -> None:
        key, data = f"data.{split}", self.settings.data
        max_length = resolve_max_length(data, self.source.config)
        needs_targets, last_turn = kind in ("sft", "dpo", "kto"), data.train_on == "last_turn"
        sequencer = Sequencer(self._vocabulary, self._template, needs_targets, last_turn)
        encoder = RowEncoder(kind, sequencer, data, max_length, labels)
        writer, tally = StoreWriter(self.folder / split, encoder.record), Tally()
        prompt_hashes, goes_last = array("Q"), array("B")
        left_out: dict[int, Any] = {}
        for encoded in encode_all(key, rows, encoder, data.num_workers):
            writer.append(encoded.chunk)
            tally.merge(encoded.tally)
            left_out |= encoded.left_out
            prompt_hashes.extend(encoded.prompt_hashes)
            goes_last.extend(encoded.goes_last)
            self._last_ids |= encoded.last_ids
            if split == "train" and sequencer.needs_targets:
                self._stop_ids |= encoded.stop_ids
        findings = tally.describe(len(rows), max_length)
        if not goes_last:
            raise NemoLiteError(" ".join([f"{key} has no usable row.", *findings]))
        self.left_out = {row: why.value.format(max_length=max_length) for row, why in left_out.items()}
        self.warnings += [*rows.notes, *(f"{key}: {finding}" for finding in findings)]

        order = np.argsort(goes_last, kind="stable")
        parts = {split: order}
        if val_fraction:
            held = hold_out(np.asarray(prompt_hashes), val_fraction, self.settings.seed)[order]
            parts = {split: order[~held], "val": order[held]}
            self.notes.append(
                f"{held.sum():,} of the {len(held):,} examples of {key} are held out for validation."
            )
        writer.finish(parts)
        self.splits |= {name: f"{split}/{name}.npy" for name in parts}

    def changes(self, has_head: bool) -> TokenizerChanges:
        pad: tuple[str | None, int | None] = None, None
        if has_head and has_tokenizer(self.source):
            pad = self._vocabulary.pad_for_head(self._last_ids)
        return TokenizerChanges(self.chat_template, tuple(sorted(self._stop_ids)), *pad)

    def summary(self, label_space: LabelSpace | None, **more: Any) -> dict[str, Any]:
        told = {"notes": self.notes, "warnings": list(dict.fromkeys(self.warnings))}
        return {"splits": self.splits, "label_space": label_space and asdict(label_space), **told, **more}
