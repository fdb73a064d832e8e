"""Rows that answer the same prompt are dealt together, so that a micro-batch computes the prompt once."""

from collections.abc import Sequence

import numpy as np

from nemo_lite.batching.packing import Packing
from nemo_lite.data.example import Example

# Each further answer copies the prompt's keys and values, which take about this share of a token's memory.
_COPY_COST = 1 / 8


def deal_rows(examples: Sequence[Example], packing: Packing) -> list[list[list[int]]]:
    """For each data rank, the rows of each micro-batch. Without any row, each rank gets only fillers."""
    if not examples:
        return [[[] for _ in rank] for rank in packing.deal(np.ones(1, int))]
    lengths = np.array([[len(sequence) for sequence in row.sequences] for row in examples])
    tokens = packing.row_tokens(lengths, np.array([row.prompt_length for row in examples]))
    if examples[0].group is None or not packing.share_prompt:
        return packing.deal(tokens)
    if packing.row_budget:
        return [[sorted(rows) for rows in rank] for rank in packing.deal(tokens)]
    bundles, sizes = _bundles(examples, tokens.tolist(), packing)
    return [
        [sorted(row for bundle in chosen for row in bundles[bundle]) for chosen in rank]
        for rank in packing.deal(np.array(sizes))
    ]


def _bundles(
    examples: Sequence[Example], tokens: list[int], packing: Packing
) -> tuple[list[list[int]], list[int]]:
    """A group is cut where it outgrows a micro-batch, or would leave other ranks or stages idle."""
    layout = packing.layout
    budget = packing.token_budget // packing.multiple * packing.multiple
    limit = min(budget, sum(tokens) / (layout.data_ranks * layout.pp))
    bundles: list[list[int]] = []
    sizes: list[int] = []
    for row, example in enumerate(examples):
        added = tokens[row] - int(example.prompt_length * (1 - _COPY_COST))
        if row and example.group == examples[row - 1].group and sizes[-1] + added <= limit:
            bundles[-1].append(row)
            sizes[-1] += added
        else:
            bundles.append([row])
            sizes.append(tokens[row])
    return bundles, sizes
