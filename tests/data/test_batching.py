"""Dealing rows into steps and micro-batches: seeded properties."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_lite.batching.micro_batch import build_micro_batch
from nemo_lite.batching.order import RowOrder
from nemo_lite.batching.packing import Packing
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.parallel.layout import Layout


def pair(rng, longest):
    prompt = rng.integers(1, 99, rng.integers(1, longest))
    answers = [np.concatenate([prompt, rng.integers(1, 99, rng.integers(1, longest))]) for _ in range(2)]
    sequences = tuple(TokenSequence(t.astype(np.int32), np.arange(len(t)) >= len(prompt)) for t in answers)
    return Example(sequences, len(prompt), np.zeros(0, np.float32))


@pytest.mark.parametrize("seed", range(60))
def test_every_row_runs_once_within_the_budget_and_the_multiple(seed):
    rng = np.random.default_rng(seed)
    layout, packed = Layout(dp=int(rng.integers(1, 5)), cp=int(rng.choice([1, 1, 2, 4]))), bool(seed % 3)
    row_budget = int(rng.integers(1, 5)) if seed % 4 == 0 else None
    packing = Packing(
        layout, packed, packed and layout.cp == 1, 16, int(rng.integers(50, 3000)), row_budget, tile=32
    )
    examples = [pair(rng, 120) for _ in range(rng.integers(1, 30))]
    lengths = np.array([[len(sequence) for sequence in row.sequences] for row in examples])
    tokens = packing.row_tokens(lengths, np.array([row.prompt_length for row in examples]))

    plan = packing.deal(tokens)
    assert len(plan) == layout.dp and len({len(rank) for rank in plan}) == 1
    assert sorted(row for rank in plan for rows in rank for row in rows) == list(range(len(examples)))
    for rows in (rows for rank in plan for rows in rank):
        parts = [build_micro_batch(examples, rows, packing, rank) for rank in range(layout.cp)]
        length = sum(len(part.tokens) for part in parts)
        assert length == packing.micro_batch_tokens(tokens[rows]) and length % 16 == 0
        assert len(rows) <= row_budget if row_budget else length <= packing.token_budget or len(rows) <= 1
        targets = sorted(token for part in parts for token in part.targets.tokens.tolist())
        assert targets == sorted(
            t for row in rows for s in examples[row].sequences for t in s.tokens[s.is_target]
        )


def test_packs_and_ranks_get_equal_work():
    tokens = np.random.default_rng(0).lognormal(np.log(512), 0.8, 256).clip(32, 4096).astype(int)
    plan = Packing(Layout(dp=4), True, False, 16, 16384).deal(tokens)
    loads = [tokens[rows].sum() for rank in plan for rows in rank]
    assert len(loads) == 4 * -(-tokens.sum() // (4 * 16384)) and max(loads) < 1.01 * min(loads)


@pytest.mark.parametrize(
    ("lengths", "is_short"), [([3072], True), ([3073], False), ([4096, *[512] * 8], True)]
)
def test_a_pack_is_short_by_its_average_query(lengths, is_short):
    sequences = [TokenSequence(np.ones(length, np.int32), np.arange(length) > 0) for length in lengths]
    examples = [Example((sequence,), 1, np.zeros(0, np.float32)) for sequence in sequences]
    batch = build_micro_batch(examples, list(range(len(lengths))), Packing(Layout(), True, False, 1, 9999), 0)
    assert batch.spans.is_short == batch.to(torch.device("cpu")).spans.is_short == is_short


def test_a_pairs_prompt_is_laid_out_once():
    example = pair(np.random.default_rng(0), 40)
    batch = build_micro_batch([example], [0], Packing(Layout(), True, True, 1, 999), 0)
    chosen, rejected = example.sequences
    assert batch.tokens.tolist() == [*chosen.tokens, *rejected.tokens[example.prompt_length :]]
    assert batch.tokens[batch.spans.key_index].tolist() == [*chosen.tokens, *rejected.tokens]
    assert batch.spans.key_index[batch.spans.key_places].tolist() == list(range(len(batch.tokens)))


@pytest.mark.parametrize("fixed", [False, True])
def test_each_epoch_holds_every_row_once_and_kto_keeps_its_batches(fixed):
    order = RowOrder(rows=23, batch_size=4, seed=1, fixed_batches=fixed)
    first, second = ([order.batch(6 * epoch + step).tolist() for step in range(6)] for epoch in range(2))
    assert all(
        sorted(row for batch in epoch for row in batch) == list(range(23)) for epoch in (first, second)
    )
    assert first != second and (sorted(first) == sorted(second)) == fixed


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(0, 2**16), st.integers(1, 4), st.sampled_from([1, 2, 3]), st.booleans(), st.booleans())
def test_each_target_is_predicted_from_exactly_the_tokens_before_it(seed, rows, cp, packed, shares):
    rng = np.random.default_rng(seed)
    examples = [pair(rng, 9) for _ in range(rows)]
    packing = Packing(Layout(cp=cp), packed, shares and packed and cp == 1, 12, 999)
    parts = [build_micro_batch(examples, list(range(rows)), packing, rank) for rank in range(cp)]
    line, found = torch.cat([part.tokens for part in parts]), []
    for part in parts:
        keys, seen = line if part.spans.key_index is None else line[part.spans.key_index], []
        for (queries, _), span in zip(
            part.spans.lengths, keys.split([n for _, n in part.spans.lengths]), strict=True
        ):
            seen += [span[: len(span) - queries + query + 1].tolist() for query in range(queries)]
        for source, target in zip(part.targets.sources.tolist(), part.targets.tokens.tolist(), strict=True):
            assert part.positions[source] == len(seen[source]) - 1
            found.append([*seen[source], target])
    sequences = [sequence for row in examples for sequence in row.sequences]
    assert sorted(found) == sorted(
        s.tokens[: i + 1].tolist() for s in sequences for i in np.flatnonzero(s.is_target)
    )
