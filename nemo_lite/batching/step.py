"""One optimizer step's rows, planned globally: this rank's micro-batches and everyone's counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from nemo_lite.batching.groups import deal_rows
from nemo_lite.batching.micro_batch import MicroBatch, build_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.batching.targets import TokenTerms
from nemo_lite.data.example import Example


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]
    # The fields below cover the global batch, and not only this rank's rows.
    source_rows: list[int]  # See `Example.source_row`.
    keys: np.ndarray  # A hash of each row's tokens and targets, which finds its reference numbers.
    target_counts: Tensor  # [rows, sequences]
    labels: Tensor  # [rows, label width]
    prompt_counts: Tensor  # [rows]: the prompt's tokens that can be predicted
    weights: Tensor  # [rows]: the sum of the weights of the first sequence's targets
    values: Tensor  # [targets, width], from `TokenSequence.values`
    tokens: int  # Padding does not count, and a pair's prompt counts once for each answer.
    extra: "Step | None" = None  # Rows that the task derives from these, and has scored with no gradient.

    @property
    def parts(self) -> list["Step"]:
        return [self] if self.extra is None else [self, self.extra]


@dataclass
class StepBuilder:
    packing: Packing
    data_rank: int
    cp_rank: int
    extra_rows: Callable[[Sequence[Example]], list[Example]]
    terms: TokenTerms

    def __call__(self, examples: Sequence[Example]) -> Step:
        extra = self.extra_rows(examples)
        return replace(self._build(examples), extra=self._build(extra) if extra else None)

    def repeated(self, examples: Sequence[Example], times: int) -> Step:
        """All the rows as one micro-batch, which every rank runs several times."""
        whole = self._micro_batch(examples, list(range(len(examples))), self.packing.for_rows(examples))
        return replace(self._build(examples), micro_batches=[whole] * times)

    def _micro_batch(self, examples: Sequence[Example], rows: list[int], packing: Packing) -> MicroBatch:
        return build_micro_batch(examples, rows, packing, self.cp_rank, self.terms)

    def _build(self, examples: Sequence[Example]) -> Step:
        packing = self.packing.for_rows(examples) if examples else self.packing
        mine = deal_rows(examples, packing)[self.data_rank]
        counts = [[int(sequence.is_target.sum()) for sequence in row.sequences] for row in examples]
        values = [row.sequences[0].values for row in examples if row.sequences[0].values is not None]
        no_values = np.zeros((0, self.terms.value_width), np.float32)
        return Step(
            micro_batches=[self._micro_batch(examples, rows, packing) for rows in mine],
            source_rows=[row.source_row for row in examples],
            keys=np.array([_key(row) for row in examples], dtype=np.uint64),
            target_counts=torch.tensor(counts, dtype=torch.float32) if examples else torch.zeros(0, 1),
            labels=torch.from_numpy(np.array([row.label for row in examples], np.float32)),
            prompt_counts=torch.tensor([max(row.prompt_length - 1.0, 0.0) for row in examples]),
            weights=torch.tensor([float(row.sequences[0].token_weights.sum()) for row in examples]),
            values=torch.from_numpy(np.concatenate([no_values, *values])),
            tokens=sum(len(sequence) for row in examples for sequence in row.sequences),
        )


def _key(example: Example) -> int:
    digest = xxhash.xxh3_64()
    for sequence in example.sequences:
        digest.update(len(sequence).to_bytes(8) + sequence.tokens.tobytes() + sequence.is_target.tobytes())
    return digest.intdigest()
