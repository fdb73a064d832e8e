import sys
from dataclasses import replace

import cloudpickle
import pytest
import torch
from torch import nn

from nemo_lite.config.compose import load_config
from nemo_lite.config.parse import parse
from nemo_lite.losses import SigmoidLoss
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import build_task
from tests.losses.test_by_hand import PAIR
from tests.settings import settings_for
from tests.tasks.helpers import SINGLE, scored, task_for, whole_loss


class Linear(nn.Module):
    needs_reference = True

    def __init__(self, beta=1.0, slope=1.0):
        super().__init__()
        self.beta, self.slope = beta, slope

    def forward(self, pairs):
        return self.slope * self.beta * (pairs.rejected_log_ratio - pairs.chosen_log_ratio)


class Bare(nn.Module):
    needs_reference = False

    def forward(self, pairs):
        return -pairs.policy_chosen


class Reduces(Bare):
    def forward(self, pairs):
        return -pairs.policy_chosen.mean()


class Learns(Bare):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))


class Fails(Bare):
    def __init__(self):
        raise ValueError("no such table")


class Doubled(SigmoidLoss):
    def forward(self, pairs):
        return 2 * super().forward(pairs)


class TrueLogit(nn.Module):
    def forward(self, rows):
        return -rows.outputs.gather(1, rows.labels[:, None])[:, 0]


def own(name, **options):
    return task_for("dpo", _target_=f"{__name__}.{name}", **options)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([f"loss._target_={__name__}.Linear", "+loss.slope=2"], -0.6),
        (["loss=custom", f"loss._target_={__name__}.Linear", "+loss.slope=2"], -6.0),
    ],
)
def test_a_class_by_its_target(overrides, expected):
    task = build_task(settings_for("task=dpo", *overrides), None)
    assert whole_loss(task, PAIR).item() == pytest.approx(expected)


def test_a_class_by_a_file_in_the_loss_group(tmp_path):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss" / "mine.yaml").write_text(f"_target_: {__name__}.Linear\nslope: 1\n")
    task = build_task(parse(load_config(["task=dpo", "loss=mine", "loss.slope=4"], tmp_path)), None)
    assert whole_loss(task, PAIR).item() == -12.0


def test_a_class_with_no_constructor_and_no_reference():
    task = own("Bare")
    assert not task.needs_reference
    assert whole_loss(task, replace(PAIR, reference=None)).item() == 1.0


def test_a_subclass_of_a_packaged_loss():
    assert whole_loss(own("Doubled", beta=0.3), PAIR) == 2 * whole_loss(task_for("dpo", beta=0.3), PAIR)


def test_a_packaged_loss_by_its_target():
    task = task_for("dpo", _target_="nemo_lite.losses.SPPOHardLoss")
    assert whole_loss(task, PAIR).item() == pytest.approx(25.0)


def test_a_classifier_loss():
    task = task_for("seq_cls", label_space=SINGLE, _target_=f"{__name__}.TrueLogit")
    assert whole_loss(task, scored([[[1, 2, 3]]], labels=[[1]])).item() == -2.0


def test_a_class_of_the_main_script_travels_by_value(monkeypatch):
    script = type("Script", (Linear,), {"__module__": "__main__"})
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Script", script, raising=False)
        pickled = cloudpickle.dumps(task_for("dpo", _target_="__main__.Script"))
    assert whole_loss(cloudpickle.loads(pickled), PAIR).item() == pytest.approx(-0.3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Linear", {"slop": 2}, "loss.slop is not an option of .*Linear, which takes beta, slope"),
        ("Bare", {"beta": 0.2}, "loss.beta is not an option of .*Bare, which takes no options"),
        ("Missing", {}, "Missing cannot be imported"),
        ("PAIR", {}, "not a class"),
        ("Fails", {}, "could not be built: ValueError: no such table"),
        ("Learns", {}, "has the parameter scale"),
        ("TrueLogit", {}, "must have the attribute needs_reference"),
    ],
)
def test_a_class_that_cannot_serve(name, options, message):
    with pytest.raises(NemoLiteError, match=message):
        own(name, **options)


def test_a_loss_that_reduces_is_refused_and_metrics_never_call_it():
    task = own("Reduces")
    assert task.metrics(PAIR)["reward_margin"] == 2.0
    with pytest.raises(NemoLiteError, match=r"Reduces returned shape \[\].*shape \[1\]"):
        whole_loss(task, PAIR)
