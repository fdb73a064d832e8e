"""Checks of the `loss` section. `conf/loss/` says which options each loss has; nothing here imports torch."""

import difflib
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from nemo_lite.config.compose import CONF_DIR
from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError

_DEFAULT_LOSSES = {"dpo": "sigmoid", "kto": "kto", "reward": "bradley_terry", "seq_cls": "classification"}
# Every other loss is DPO's.
_TASKS = {"kto": "kto", "apo_zero_unpaired": "kto", "bradley_terry": "reward", "classification": "seq_cls"}
_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")

_Range = tuple[Callable[[float], bool], str]
_POSITIVE: _Range = (lambda value: value > 0, "a number above 0")
_NON_NEGATIVE: _Range = (lambda value: value >= 0, "a number of 0 or more")
_RANGES: dict[str, _Range] = {
    "beta": _POSITIVE,
    "center_rewards_coefficient": _NON_NEGATIVE,
    "desirable_weight": _NON_NEGATIVE,
    "discopop_tau": _POSITIVE,
    "f_alpha_divergence_coef": (lambda value: True, "a number"),
    "label_smoothing": (lambda value: 0 <= value < 0.5, "a number from 0 to below 0.5"),
    "ld_alpha": (lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "simpo_gamma": _NON_NEGATIVE,
    "undesirable_weight": _NON_NEGATIVE,
}


@cache
def packaged_losses() -> Mapping[str, Mapping[str, Any]]:
    """Each loss's name, with its `_target_` and its options' defaults."""
    files = [file for file in sorted(CONF_DIR.glob("loss/*.yaml")) if file.stem != "custom"]
    losses: dict[str, Any] = {file.stem: OmegaConf.to_container(OmegaConf.load(file)) for file in files}
    return losses


def check_loss(settings: Settings) -> None:
    task, options = settings.task.name, dict(settings.loss)
    target = options.pop("_target_", None)
    name = next((name for name, loss in packaged_losses().items() if loss["_target_"] == target), None)
    if name is not None:
        _check_task(name, task)
        foreign = inherited_options(settings) - packaged_losses()[name].keys()
        check_options(name, {key: value for key, value in options.items() if key not in foreign})
    elif task == "sft":
        for key in settings.loss:
            raise NemoLiteError(f"loss.{key} has no effect on task=sft, whose loss is always the mean NLL.")
    elif not isinstance(target, str):
        raise NemoLiteError("The loss needs a class: set loss._target_=my_module.MyLoss.")
    elif target.startswith("nemo_lite."):
        targets = [loss["_target_"] for loss in packaged_losses().values()]
        raise NemoLiteError(f"loss._target_={target} is not a public loss.{_suggestion(target, targets)}")


def inherited_options(settings: Settings) -> set[str]:
    """What `loss._target_=...` leaves behind of the task's default loss, with no say of the user's."""
    defaults = packaged_losses()[_DEFAULT_LOSSES[settings.task.name]]
    if not defaults.keys() <= settings.loss.keys():
        return set()  # the section comes from another file
    return {key for key, value in defaults.items() if settings.loss[key] == value}


def check_options(name: str, options: Mapping[str, Any]) -> None:
    defaults = packaged_losses()[name]
    for key, value in options.items():
        if key not in defaults:
            known = ", ".join(option for option in defaults if option != "_target_") or "none"
            raise NemoLiteError(f"loss.{key} is not an option of loss={name}. Its options are: {known}.")
        if value is None and defaults[key] is None:
            continue
        if key in _RANGES:
            _check_number(key, value, _RANGES[key])
        elif key == "f_divergence_type" and value not in _DIVERGENCES:
            raise NemoLiteError(f"loss.{key} cannot be {value!r}: the choices are {', '.join(_DIVERGENCES)}.")

    values = {**defaults, **options}
    if name == "mix":
        _check_mix({key: value for key, value in options.items() if value is not None})
    elif name == "exo_pair" and values["label_smoothing"] == 0:
        raise NemoLiteError("loss.label_smoothing must be above 0 for exo_pair, which takes its logarithm.")
    elif values.get("desirable_weight") == values.get("undesirable_weight") == 0:
        raise NemoLiteError("loss.desirable_weight and loss.undesirable_weight cannot both be 0.")
    coefficient = "f_alpha_divergence_coef"
    if (
        values.get(coefficient) != defaults.get(coefficient)
        and values["f_divergence_type"] != "alpha_divergence"
    ):
        raise NemoLiteError(
            f"loss.{coefficient} has no effect without loss.f_divergence_type=alpha_divergence."
        )


def _check_task(name: str, task: str) -> None:
    if (owner := _TASKS.get(name, "dpo")) != task:
        choices = ", ".join(_losses_of(task))
        advice = f" The losses of task={task} are: {choices}." if choices else ""
        raise NemoLiteError(f"loss={name} is for task={owner}, not task={task}.{advice}")


def _check_mix(shared: dict[str, Any]) -> None:
    weights = shared.pop("weights", None)
    if not isinstance(weights, dict) or not weights:
        raise NemoLiteError("loss=mix needs loss.weights, such as '+loss.weights={sigmoid:1.0,hinge:0.5}'.")
    choices = [name for name in _losses_of("dpo") if name != "mix"]
    for name, weight in weights.items():
        if name not in choices:
            advice = "set task.rpo_alpha" if name == "sft" else f"the choices are {', '.join(choices)}"
            raise NemoLiteError(f"loss.weights.{name} names no loss that a mix can hold: {advice}.")
        _check_number(f"weights.{name}", weight, _POSITIVE)

    members = {name: packaged_losses()[name] for name in weights}
    for key in shared:
        if not any(key in member for member in members.values()):
            raise NemoLiteError(f"loss.{key} is not an option of any loss in the mix ({', '.join(members)}).")
    divergence = shared.get("f_divergence_type", "reverse_kl")
    for name, member in members.items():
        if divergence != "reverse_kl" and "f_divergence_type" not in member:
            raise NemoLiteError(f"loss.f_divergence_type={divergence} does not hold for {name}, in the mix.")
        check_options(name, {key: value for key, value in shared.items() if key in member})


def _check_number(key: str, value: Any, allowed: _Range) -> None:
    holds, wanted = allowed
    if type(value) not in (int, float) or not math.isfinite(value) or not holds(value):
        raise NemoLiteError(f"loss.{key} cannot be {value!r}: it should be {wanted}.")


def _losses_of(task: str) -> list[str]:
    return [name for name in packaged_losses() if _TASKS.get(name, "dpo") == task]


def _suggestion(word: str, choices: list[str]) -> str:
    return "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(word, choices, n=1))
