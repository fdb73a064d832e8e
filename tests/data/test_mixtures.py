"""`data.weights`, and the metrics of each validation source."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_lite import load_config
from nemo_lite.batching.mixture import Mixture
from nemo_lite.batching.order import RowOrder
from nemo_lite.commands import plan
from nemo_lite.support.errors import NemoLiteError
from tests import models
from tests.run import runs


class Sources(SimpleNamespace):
    def __len__(self):
        return len(self.sources)


def mixed(sizes, weights, batch_size, seed=0):
    examples = Sources(sources=np.repeat(range(len(sizes)), sizes), source_names=())
    examples.row_starts = np.arange(sum(sizes))
    mixture = Mixture(examples, weights, batch_size, seed)
    return examples.sources, RowOrder(sum(sizes), batch_size, seed, mixture=mixture)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([0.01, 0.1, 0.3, 1, 2, 7])), min_size=1, max_size=5
    ),
    st.integers(1, 12),
)
def test_every_step_draws_in_proportion_and_each_source_is_cycled(sources, batch_size):
    sizes, weights = map(list, zip(*sources, strict=True))
    source_of, order = mixed(sizes, weights, batch_size)
    batches, shares = list(order.batches(60)), np.array(weights) / sum(weights)
    counts = np.array([np.bincount(source_of[rows], minlength=len(sizes)) for rows in batches])
    owed = np.outer(counts.sum(1), shares)
    assert (abs(counts - owed) < 1).all() and (abs(np.cumsum(counts - owed, 0)) < 1.5).all()
    assert counts[: order.steps_per_epoch].sum() == sum(sizes)
    drawn = np.concatenate(batches)
    for source, size in enumerate(sizes):
        own = drawn[source_of[drawn] == source].tolist()
        assert all(
            len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size)
        )
    assert mixed(sizes, weights, batch_size)[1].batch(41).tolist() == batches[41].tolist()
    assert sorted(np.concatenate(order.covering_batches(60))) == sorted(set(drawn))


def test_remainders_carry_over_and_the_order_follows_the_seed():
    _, in_file_order = mixed([2, 10, 4], [3, 5, 0], 4, seed=None)
    assert [rows.tolist() for rows in in_file_order.batches(3)] == [[0, 1, 2, 3], [0, 4, 5, 6], [1, 0, 7, 8]]
    first, second = (np.concatenate(list(mixed([8, 8], [1, 0], 8, seed)[1].batches(2))) for seed in (0, 1))
    assert len({tuple(rows) for rows in (first[:8], first[8:], second[:8])}) == 3


def sources(folder, task):
    rows = runs.ROWS["sft" if task == "sft" else "dpo"]
    for name, part in ("few", rows[:2]), ("many", rows[2:]):
        models.write_rows(folder / f"{name}.jsonl", part)
    return f"[{folder}/few.jsonl,{folder}/many.jsonl]"


@pytest.mark.parametrize(("task", "ranks"), [("dpo", 2), ("kto", 1)])
def test_a_mixture_resumes_and_its_reference_covers_later_epochs(tmp_path, task, ranks):
    options = [f"task={task}", f"data.train={sources(tmp_path, task)}", "data.weights=[3,1]"]
    options += ["data.global_batch_size=8", "trainer.max_steps=5", "optim.lr=3e-3", "optim.eps=1e-3"]
    options += [options[1].replace("data.train", "data.val"), "trainer.val_check_interval=5"]
    whole = models.train(tmp_path / "whole", *options).output_dir
    runs.preempt(tmp_path / "broken", 3, *options)
    with pytest.raises(NemoLiteError, match=r"data\.weights"):
        models.train(tmp_path / "broken", *options, "data.weights=[1,1]", "resume=auto")
    resumed = models.train(
        tmp_path / "broken", *options, "resume=auto", f"trainer.devices={ranks}"
    ).output_dir
    runs.assert_same_run(resumed, whole, 1e-5)
    ours, expected = (models.metric_lines(folder, "val_loss")[-1] for folder in (resumed, whole))
    for name in "val_loss/few", "val_loss/many":
        assert ours[name] == pytest.approx(expected[name], rel=1e-5)


def test_plan_shows_the_passes_over_each_source(tmp_path, capsys):
    options = [f"data.train={sources(tmp_path, 'sft')}", "data.weights=[3,1]", "trainer.max_epochs=1"]
    plan.main(load_config([*options, "trainer.accelerator=cpu"]), None)
    shown = capsys.readouterr().out
    assert "few.jsonl gives 75.0% of the rows: 4.5 pass(es) over its 2." in shown
    assert "many.jsonl gives 25.0% of the rows: 0.3 pass(es) over its 10." in shown


def test_a_source_that_validation_does_not_reach_is_named(tmp_path, capsys):
    options = [f"data.val={sources(tmp_path, 'sft')}", "data.global_batch_size=2", "trainer.max_steps=1"]
    runs.train(tmp_path / "run", *options, "+trainer.limit_val_batches=1")
    assert "covers a row of many, because of trainer.limit_val_batches" in capsys.readouterr().err


def test_each_validation_source_has_the_metrics_that_it_has_alone(tmp_path):
    def first_validation(name, val, *more):
        folder = runs.train(tmp_path / name, f"data.val={val}", "trainer.max_steps=1", *more).output_dir
        return json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])

    both = first_validation("both", sources(tmp_path, "sft"), "checkpoint.monitor=val_loss/few")
    for name in "few", "many":
        alone = first_validation(name, tmp_path / f"{name}.jsonl")
        assert not any("/" in metric for metric in alone)
        for metric in "val_loss", "val_perplexity":
            assert both[f"{metric}/{name}"] == pytest.approx(alone[metric], rel=1e-5)
    assert both["val_loss/few"] != pytest.approx(both["val_loss/many"], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["data.weights=[1]"], "one number for each of the 2"),
        (["data.weights=[0,0]"], "not all may be 0"),
        (["data.weights=[1,1]", "data.max_length=3"], "gives .*many.jsonl a share, but it has no row"),
    ],
)
def test_weights_that_cannot_be_met_are_refused(tmp_path, options, message):
    names = sources(tmp_path, "sft")
    models.write_rows(tmp_path / "few.jsonl", [{"text": "a"}])
    with pytest.raises(NemoLiteError, match=message):
        models.train(tmp_path / "run", f"data.train={names}", "data.max_left_out=1", *options)
