"""However a tensor was cut into boxes when it was saved, any other boxes read their own values."""

import itertools
import math
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_lite.checkpoint import tensors
from nemo_lite.checkpoint.index import write_index
from nemo_lite.checkpoint.tensors import Box, load_boxes, save_boxes, stored_weights


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def save(boxes, folder):
    (stored,) = save_boxes(boxes, folder, dist.group.WORLD)
    write_index(folder, stored.boxes)


def cut(draw, whole):
    """Views that cover `whole`, in any order."""
    edges = [sorted({0, size} | draw(st.sets(st.integers(0, size), max_size=2))) for size in whole.shape]
    boxes = [
        Box("weight/w", whole.shape, tuple(a for a, _ in spans), whole[tuple(slice(*span) for span in spans)])
        for spans in itertools.product(*map(itertools.pairwise, edges))
    ]
    return draw(st.permutations(boxes))


def laid_out(draw, values):
    """The same values, with the dimensions in any order in memory, as a transposed weight has them."""
    order = draw(st.permutations(range(values.dim())))
    return values.permute(order).contiguous().permute([order.index(axis) for axis in range(values.dim())])


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.data())
def test_any_boxes_read_what_any_others_saved(shape, data):
    whole = torch.arange(1.0, math.prod(shape) + 1).view(shape)
    loaded = laid_out(data.draw, torch.zeros(shape))
    wanted = cut(data.draw, loaded)
    some = data.draw(st.integers(1, len(wanted)))
    with tempfile.TemporaryDirectory() as name:
        save(cut(data.draw, laid_out(data.draw, whole)), Path(name))
        load_boxes(wanted[:some], Path(name))
        assert torch.equal(dict(stored_weights(Path(name)))["w"], whole)
    assert all(torch.equal(box.values, box.within(whole)) for box in wanted[:some])
    assert not any(box.values.any() for box in wanted[some:])


def test_of_many_tensors_only_the_wanted_boxes_are_read_and_each_once(tmp_path, monkeypatch):
    def experts(values):
        return [Box(f"weight/{number}", (2, 3), (0, 0), each) for number, each in enumerate(values)]

    saved, loaded, reads, read = torch.randn(1000, 2, 3), torch.zeros(1000, 2, 3), [], tensors.read_box
    save(experts(saved), tmp_path)
    monkeypatch.setattr(
        tensors, "read_box", lambda stored, *rest: reads.append(stored) or read(stored, *rest)
    )
    rows = [
        Box(box.key, (2, 3), (row, 0), box.values[[row]]) for box in experts(loaded)[::8] for row in (0, 1)
    ]
    load_boxes(rows, tmp_path)
    assert len(reads) == 125
    assert torch.equal(torch.cat([box.values for box in rows]), saved[::8].flatten(0, 1))
