"""The layout's arithmetic, with no ranks."""

import itertools
import math
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_lite import NemoLiteError
from nemo_lite.backends.runtime import import_megatron
from nemo_lite.config.schema import PrecisionSettings
from nemo_lite.parallel.grid import AXES, RankGrid
from nemo_lite.parallel.layout import Layout
from tests.models import train

BF16, FP8 = PrecisionSettings(name="bf16"), PrecisionSettings(name="fp8", scaling="current")
BLOCKWISE = PrecisionSettings(name="fp8", scaling="blockwise")


def test_the_length_multiple_is_the_least_that_every_split_and_kernel_takes():
    for tp, cp, sp in itertools.product(range(1, 17), range(1, 17), (False, True)):
        layout = Layout(tp=tp, cp=cp, sequence_parallel=sp)
        split = cp * (tp if sp else 1)
        for precision, kernel in ((BF16, None), (FP8, 16), (BLOCKWISE, 128)):
            works = (
                n
                for n in itertools.count(16, 16)
                if n % (2 * cp * tp) == 0 and (not kernel or n / split % kernel == 0)
            )
            multiple = layout.length_multiple(precision)
            assert multiple == next(works)
            assert layout.length_multiple(precision, 3 * multiple) == 3 * multiple


def test_368_tokens_suit_tp2_cp2_in_bf16_but_not_in_fp8():
    layout = Layout(tp=2, cp=2, sequence_parallel=True)
    assert layout.length_multiple(BF16, 368) == 368
    with pytest.raises(NemoLiteError, match="multiple of 64"):
        layout.length_multiple(FP8, 368)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.devices=6 parallel.tp=4", "The product may be 1, 2, 3, 6"),
        ("trainer.devices=3 parallel.tp=3", "2 key-value heads. It may be 1, 2, 4"),
        ("trainer.devices=3 parallel.pp=3", "2 layers. It may be 1 to 2"),
        ("trainer.devices=2 parallel.cp=2 data.pad_seq_length_to_mult=6", "multiple of 4"),
        ("trainer.devices=2 parallel.order=[tp,cp]", "must name each axis"),
        ("trainer.devices=4 parallel.gtp=2 +parallel.groups.gtp=[[0,1,2,3]]", "must hold 2 rank"),
        ("trainer.devices=4 parallel.gtp=2 +parallel.groups.gtp=[[0,1],[1,2]]", "overlap"),
        ("trainer.devices=4 parallel.gtp=2 +parallel.groups.gtp=[[0,1]]", r"leave out rank\(s\) \[2, 3\]"),
        ("trainer.devices=4 parallel.gtp=2 +parallel.groups.gtp=[[0,1],[2,4]]", "only ranks 0 to 3"),
        ("trainer.devices=4 parallel.gtp=2 +parallel.groups.gtp=[[0,3],[1,2]]", "do not form a grid"),
        (
            "trainer.devices=4 parallel.gtp=2 parallel.tp=2 +parallel.groups.gtp=[[0,1],[2,3]] "
            "+parallel.groups.tp=[[0,1],[2,3]]",
            "do not form a grid",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_any_rank_starts(overrides, message, tmp_path):
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path, *overrides.split())
    assert not (tmp_path / "config.yaml").exists()


def test_neighbouring_ranks_differ_in_the_first_axis():
    layout = Layout(tp=2, gtp=2, pp=2)
    assert RankGrid.build(layout, AXES, {}).groups("gtp") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert RankGrid.build(layout, ["gtp", "pp", "tp"], {}).groups("tp") == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_the_other_axes_are_derived_to_fit_the_given_ones():
    rng = random.Random(0)
    for _ in range(200):
        layout = Layout(**{axis: rng.randint(1, 3) for axis in AXES})
        wanted = RankGrid.build(layout, rng.sample(AXES, 5), {})
        given = {axis: wanted.groups(axis) for axis in rng.sample(AXES, rng.randint(1, 5))}
        grid = RankGrid.build(layout, AXES, given)
        assert all(grid.groups(axis) == groups for axis, groups in given.items())
        assert np.array_equal(np.sort(grid.ranks, axis=None), np.arange(math.prod(layout.degrees.values())))


@pytest.mark.parametrize(("pp", "vpp", "layers"), [(2, 2, 5), (2, 2, 6), (3, 2, 7), (4, 3, 61)])
def test_chunks_take_the_layers_in_turn_and_keep_the_stages_even(pp, vpp, layers):
    chunks = [Layout(pp=pp, vpp=vpp).chunks_of(stage, layers) for stage in range(pp)]
    in_turn = [of_stage[number] for number in range(vpp) for of_stage in chunks]
    assert all(in_turn) and [index for chunk in in_turn for index in chunk] == list(range(layers))
    assert {sum(map(len, of_stage)) for of_stage in chunks} <= {layers // pp, layers // pp + 1}


@pytest.mark.parametrize(("pp", "vpp"), [(2, 2), (4, 3)])
def test_the_micro_batches_in_flight_are_those_of_megatrons_schedule(pp, vpp):
    import_megatron()
    from megatron.core.pipeline_parallel.schedules import get_pp_rank_microbatches, get_schedule_table

    chunks = [chunk for _, chunk in get_schedule_table(4 * pp, vpp, pp)]
    for stage in range(pp):
        group = SimpleNamespace(size=lambda: pp, rank=partial(int, stage))
        communicator = SimpleNamespace(pp_group=group, virtual_pipeline_model_parallel_size=vpp)
        _, _, warm_up, steady = get_pp_rank_microbatches(4 * pp, vpp, pp, p2p_communicator=communicator)
        expected = {
            tuple(
                chunks[: warm_up + done + 1].count(each) - chunks[:done].count(vpp - 1 - each)
                for each in range(vpp)
            )
            for done in range(steady)
        }
        assert Layout(pp=pp, vpp=vpp).in_flight(stage) == expected
