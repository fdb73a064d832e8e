import subprocess
import sys
from dataclasses import asdict, is_dataclass

import pytest
from hydra.utils import get_class
from torch import nn

from nemo_lite import losses
from nemo_lite.config.loss_options import check_loss, packaged_losses
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import build_task
from tests.losses.test_by_hand import LONG_PAIR
from tests.settings import settings_for
from tests.tasks.helpers import settings_with, task_for, whole_loss

PAIR_LOSSES = [
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "sigmoid_norm", "udpo", "simpo", "orpo"),
]
CHANGES = {
    "beta": {"beta": 0.05},
    "ld_alpha": {"ld_alpha": 0.25},
    "f_divergence_type": {"f_divergence_type": "js_divergence"},
    "f_alpha_divergence_coef": {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.25},
    "label_smoothing": {"label_smoothing": 0.2},
    "discopop_tau": {"discopop_tau": 1.0},
    "simpo_gamma": {"simpo_gamma": 1.0},
}


def test_the_yaml_files_and_the_public_classes_agree():
    public = [getattr(losses, name) for name in losses.__all__]
    classes = {name: get_class(loss["_target_"]) for name, loss in packaged_losses().items()}
    assert set(classes.values()) == {item for item in public if issubclass(item, nn.Module)}
    for name, loss in classes.items():
        if is_dataclass(loss):
            assert packaged_losses()[name] == {
                "_target_": f"nemo_lite.losses.{loss.__name__}",
                **asdict(loss()),
            }


@pytest.mark.parametrize("loss", PAIR_LOSSES)
def test_an_option_changes_the_loss_or_is_refused_alone_and_in_a_mix(loss):
    default = whole_loss(task_for("dpo", loss), LONG_PAIR)
    for option, change in CHANGES.items():
        if option in packaged_losses()[loss]:
            changed = whole_loss(task_for("dpo", loss, **change), LONG_PAIR)
            assert changed != default
            own = {key: value for key, value in packaged_losses()[loss].items() if key == "label_smoothing"}
            mix = task_for("dpo", "mix", weights={loss: 2}, **own | change)
            assert whole_loss(mix, LONG_PAIR) == 2 * changed
        else:
            for section in ({"loss": loss}, {"loss": "mix", "weights": {loss: 1}}):
                with pytest.raises(NemoLiteError, match=f"loss.{next(iter(change))} is not an option"):
                    check_loss(settings_with("dpo", **section, **change))


@pytest.mark.parametrize(
    ("task", "loss", "options", "message"),
    [
        ("sft", "ipo", {}, "loss=ipo is for task=dpo, not task=sft"),
        ("dpo", "kto", {}, "loss=kto is for task=kto.*sigmoid"),
        ("sft", None, {"beta": 0.1}, "loss.beta is not an option of loss=nll"),
        ("seq_cls", None, {"beta": 0.1}, "loss.beta is not an option"),
        ("dpo", "nca_pair", {"f_divergence_type": "reverse_kl"}, "loss.f_divergence_type is not an option"),
        ("dpo", None, {"beta": 0}, "loss.beta cannot be 0"),
        ("dpo", None, {"beta": None}, "loss.beta cannot be None"),
        ("dpo", None, {"beta": True}, "loss.beta cannot be True"),
        ("dpo", None, {"beta": "high"}, "loss.beta cannot be 'high'"),
        ("dpo", None, {"beta": float("inf")}, "loss.beta cannot be inf"),
        ("dpo", None, {"ld_alpha": 1.5}, "loss.ld_alpha cannot be 1.5"),
        ("dpo", None, {"f_divergence_type": "kl"}, "loss.f_divergence_type cannot be 'kl'"),
        ("dpo", None, {"f_alpha_divergence_coef": 0.3}, "loss.f_alpha_divergence_coef has no effect"),
        ("dpo", "robust", {"label_smoothing": 0.5}, "loss.label_smoothing cannot be 0.5"),
        ("dpo", "exo_pair", {"label_smoothing": 0}, "loss.label_smoothing must be above 0"),
        ("kto", None, {"desirable_weight": -1}, "loss.desirable_weight cannot be -1"),
        ("kto", None, {"desirable_weight": 0, "undesirable_weight": 0}, "cannot both be 0"),
        ("dpo", "mix", {}, "loss=mix needs loss.weights"),
        ("dpo", "mix", {"weights": [1, 2]}, "loss=mix needs loss.weights"),
        ("dpo", "mix", {"weights": {"kto": 1}}, "loss.weights.kto names no loss"),
        ("dpo", "mix", {"weights": {"sigmoid": 1, "sft": 1}}, "set task.rpo_alpha"),
        ("dpo", "mix", {"weights": {"hinge": 0}}, "loss.weights.hinge cannot be 0"),
        ("dpo", "mix", {"weights": {"exo_pair": 1}, "label_smoothing": 0}, "must be above 0"),
        ("dpo", "mix", {"weights": {"ipo": 1}, "f_alpha_divergence_coef": 0.3}, "has no effect"),
        ("dpo", "mix", {"weights": {"ipo": 1, "orpo": 1}, "f_divergence_type": "forward_kl"}, "for orpo"),
        ("dpo", None, {"_target_": None}, "set loss._target_"),
        ("dpo", None, {"_target_": "nemo_lite.losses.IpoLoss"}, "Did you mean nemo_lite.losses.IPOLoss"),
    ],
)
def test_a_mistake_is_named(task, loss, options, message):
    with pytest.raises(NemoLiteError, match=message):
        check_loss(settings_with(task, loss, **options))


def test_options_from_the_command_line():
    mix = settings_for("task=dpo", "loss=mix", "+loss.weights={simpo:1.0,orpo:0.5}", "loss.simpo_gamma=1")
    expected = settings_with("dpo", "mix", weights={"simpo": 1.0, "orpo": 0.5}, simpo_gamma=1)
    assert mix.loss == expected.loss
    with pytest.raises(NemoLiteError, match=r"loss\.simpo_gamma is not an option of the chosen loss.*simpo"):
        settings_for("task=dpo", "loss=ipo", "loss.simpo_gamma=1")


@pytest.mark.parametrize(
    ("weights", "needed"), [({"simpo": 1, "orpo": 1}, False), ({"simpo": 1, "hinge": 1}, True)]
)
def test_a_mix_needs_the_reference_if_a_member_does(weights, needed):
    assert task_for("dpo", "mix", weights=weights).needs_reference is needed


def test_the_check_imports_no_torch():
    code = "import sys, nemo_lite.config.loss_options; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("loss", ["robust", "udpo", "simpo", "exo_pair"])
def test_a_member_of_a_mix_has_its_own_defaults(loss):
    mix = build_task(settings_for("task=dpo", "loss=mix", f"+loss.weights={{hinge:1,{loss}:1}}"), None)
    alone = sum(whole_loss(task_for("dpo", name), LONG_PAIR) for name in ("hinge", loss))
    assert whole_loss(mix, LONG_PAIR).item() == pytest.approx(alone.item())


def test_a_stored_mix_keeps_its_meaning():
    stored = task_for("dpo", "mix", weights={"robust": 1}, beta=0.1, label_smoothing=None)
    assert whole_loss(stored, LONG_PAIR) == whole_loss(task_for("dpo", "sigmoid"), LONG_PAIR)
    assert settings_for("task=dpo", "loss=mix", "+loss.weights={ipo:1,hinge:1}").loss["beta"] == 0.1
