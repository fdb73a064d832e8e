"""Cutting pieces, against the positions that a real tensor has; and noticing that weights have changed."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_lite.backends.runtime import import_megatron

import_megatron()
from nemo_lite.model.pieces import Piece, checksums, cut  # noqa: E402

sides = st.tuples(st.integers(0, 3), st.integers(0, 4))  # An offset and a size.


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.lists(sides, min_size=1, max_size=4), min_size=1, max_size=3), st.data())
def test_a_cut_holds_exactly_the_values_of_its_range(boxes, data):
    tensors, pieces, start = {}, [], 0
    for number, box in enumerate(boxes):
        offsets, sizes = zip(*box, strict=True)
        tensors[str(number)] = 10_000 * number + torch.arange(7 ** len(box)).view([7] * len(box))
        pieces.append(Piece(str(number), offsets, sizes, start))
        start += math.prod(sizes)
    local = torch.cat([tensors[piece.name][piece.box].flatten() for piece in pieces])
    first = data.draw(st.integers(0, start))
    last = data.draw(st.integers(first, start + 3))  # Past the end lies padding, which is in no piece.

    parts = cut(pieces, first, last)
    assert sum(math.prod(part.sizes) for part in parts) == len(local[first:last])
    assert len({part.start for part in parts}) == len(parts) <= sum(2 * len(box) - 1 for box in boxes)
    for part in parts:
        assert torch.equal(part.view(local[first:last]), tensors[part.name][part.box])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_that_changes_all_values_alike_changes_the_checksum(dtype):
    norm = torch.ones(4096, dtype=dtype)
    assert len(set(checksums([norm, 2 * norm, 3 * norm, -norm, 0 * norm]))) == 5
