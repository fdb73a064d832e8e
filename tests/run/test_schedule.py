"""The learning rate of each step, against transformers' schedules, and across a resume."""

import pytest
import torch
from transformers import optimization

from nemo_lite.engine.schedule import Schedule
from tests.models import metric_lines
from tests.run.runs import assert_same_run, preempt, train, unbroken
from tests.settings import settings_for


def rates(make_schedule, steps=20):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    schedule, found = make_schedule(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return found


def our_rates(*overrides, steps=20):
    settings = settings_for("optim.lr=2", *overrides).optim
    return rates(lambda optimizer: Schedule(optimizer, settings, steps), steps)


@pytest.mark.parametrize(
    ("overrides", "theirs"),
    [
        (
            "optim.min_lr_ratio=0.25 optim.warmup_steps=3",
            lambda optimizer: optimization.get_cosine_with_min_lr_schedule_with_warmup(
                optimizer, 3, 20, min_lr_rate=0.25
            ),
        ),
        (
            "optim.schedule=linear optim.min_lr_ratio=0.25 optim.warmup_steps=3",
            lambda optimizer: optimization.get_polynomial_decay_schedule_with_warmup(
                optimizer, 3, 20, lr_end=0.5
            ),
        ),
        (
            "optim.schedule=wsd optim.warmup_steps=0.2",
            lambda optimizer: optimization.get_wsd_schedule(optimizer, 4, 2, 20, decay_type="linear"),
        ),
        (
            "optim.schedule=wsd optim.decay_steps=7 optim.min_lr_ratio=0.1",
            lambda optimizer: optimization.get_wsd_schedule(
                optimizer, 0, 7, 20, decay_type="linear", min_lr_ratio=0.1
            ),
        ),
    ],
)
def test_the_rates_are_those_of_transformers(overrides, theirs):
    assert our_rates(*overrides.split()) == pytest.approx(rates(theirs), rel=1e-12)


def test_a_decay_that_would_begin_in_the_warm_up_begins_after_it(capsys):
    found = our_rates("optim.schedule=wsd", "optim.warmup_steps=2", "optim.decay_steps=5", steps=6)
    assert found == pytest.approx([0, 1, 2, 1.5, 1, 0.5])
    assert "optim.decay_steps=5" in capsys.readouterr().err


def test_a_resume_in_the_decay_goes_on_with_its_rates(tmp_path):
    overrides = "optim.schedule=wsd", "optim.decay_steps=4", "optim.min_lr_ratio=0.2"
    preempt(tmp_path, 7, *overrides)
    train(tmp_path, "resume=auto", *overrides)
    shares = [line["lr"] / 3e-3 for line in metric_lines(tmp_path)]
    assert shares == pytest.approx([1] * 6 + [0.8, 0.6, 0.4])
    assert_same_run(tmp_path, unbroken(*overrides))


def test_a_share_of_warm_up_leaves_a_run_of_one_step_its_rate():
    assert our_rates("optim.warmup_steps=0.1", steps=1) == [2]
