"""The tokens whose log-probabilities a task reads, and how it turns them into numbers for each sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_lite.data.example import Example

# The part of its sequence that a target lies in. HEAD is as many targets as the row's shortest answer has,
# and TAIL is the rest, which `ld_alpha` weights. PROMPT's tokens are read only if the task asks for them.
HEAD, TAIL, PROMPT = range(3)


@dataclass(frozen=True)
class Targets:
    """Each field has one value for each target."""

    sources: Tensor  # The index of the token that predicts it.
    tokens: Tensor
    sequences: Tensor  # The number of its sequence, counted through the rows.
    parts: Tensor
    weights: Tensor
    numbers: Tensor  # Its place among all the step's targets, sequence after sequence.
    values: Tensor  # [targets, width], from `TokenSequence.values`

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> "Targets":
        return Targets(*(field[index] for field in vars(self).values()))

    @classmethod
    def of(
        cls, examples: list[Example], places: list[np.ndarray], firsts: list[int], terms: "TokenTerms"
    ) -> "Targets":
        """For each sequence, `places` says where its tokens lie, and `firsts` numbers its first target."""
        columns: list[Any] = [[np.zeros(0, dtype)] for dtype in (*[np.int64] * 4, np.float32, np.int64)]
        columns.append([np.zeros((0, terms.value_width), np.float32)])
        sequences = [(example, index) for example in examples for index in range(len(example.sequences))]
        for number, ((example, index), place) in enumerate(zip(sequences, places, strict=True)):
            sequence = example.sequences[index]
            shortest = min(np.count_nonzero(other.is_target) for other in example.sequences)
            predicted = np.flatnonzero(sequence.is_target)
            parts = np.where(np.arange(len(predicted)) < shortest, HEAD, TAIL)
            if terms.reads_prompt and index == 0:
                prompt = np.arange(1, example.prompt_length)
                predicted = np.concatenate([prompt, predicted])
                parts = np.concatenate([np.full_like(prompt, PROMPT), parts])
            no_values = np.zeros((len(parts), terms.value_width), np.float32)
            fields = (
                place[predicted - 1],
                sequence.tokens[predicted],
                np.full_like(parts, number),
                parts,
                sequence.token_weights[predicted].astype(np.float32),
                firsts[number] + np.arange(len(parts)),
                no_values if sequence.values is None else sequence.values,
            )
            for column, field in zip(columns, fields, strict=True):
                column.append(field)
        return cls(*(torch.from_numpy(np.concatenate(column)) for column in columns))


# (some targets' log-probabilities, those targets) -> the loss's gradient for each log-probability
TokenGradient = Callable[[Tensor, Targets], Tensor]


@dataclass(frozen=True)
class TokenTerms:
    """A task maps each target to `width` terms. The model's outputs are their sums for each sequence."""

    width: int
    # (log-probabilities [N], whether each target is the likeliest token [N], the targets) -> [N, width]
    # With a teacher, the first two are the divergences, and whether the two models' likeliest tokens agree.
    of: Callable[[Tensor, Tensor, Targets], Tensor]
    reads_prompt: bool = False
    temperature: float = 1.0  # It divides the logits.
    value_width: int = 0  # That of `Targets.values`.
    keeps_log_probs: bool = False  # Whether the task also gets each target's own log-probability.


def log_prob_sums(reads_prompt: bool = False) -> TokenTerms:
    """One sum of log-probabilities for each part of a sequence."""
    width = (PROMPT if reads_prompt else TAIL) + 1
    return TokenTerms(width, partial(_by_part, width), reads_prompt)


def _by_part(width: int, log_probs: Tensor, _is_hit: Tensor, targets: Targets) -> Tensor:
    is_its_part = targets.parts[:, None] == torch.arange(width, device=log_probs.device)
    return log_probs[:, None].where(is_its_part, 0)


LOG_PROB_SUMS = log_prob_sums()
