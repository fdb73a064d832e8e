"""Checks of the `loss` section. `conf/loss/` says which options each loss has; nothing here imports torch."""

import difflib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemo_lite.config.conf_folder import choices_of, packaged
from nemo_lite.config.messages import validation_message
from nemo_lite.config.other_trainers import advice_for_key
from nemo_lite.config.schema import NonNegative, Number, Positive, Settings
from nemo_lite.config.task_specs import DISTILL, DPO, GRPO, TASKS, TaskSpec
from nemo_lite.support.errors import NemoLiteError

Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]


class _OptionRanges(BaseModel):
    """The range of every packaged loss's options. The defaults here only make the fields optional."""

    model_config = ConfigDict(strict=True)

    beta: Positive = 1
    center_rewards_coefficient: NonNegative | None = None
    desirable_weight: NonNegative = 1
    discopop_tau: Positive = 1
    f_alpha_divergence_coef: Number = 0
    f_divergence_type: Divergence = "reverse_kl"
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0
    ld_alpha: Annotated[NonNegative, Field(le=1)] | None = None
    simpo_gamma: NonNegative = 0
    undesirable_weight: NonNegative = 1
    weights: dict[str, Positive] = {}


class _PolicyRanges(_OptionRanges):
    beta: NonNegative = 0
    epsilon: Annotated[NonNegative, Field(le=1)] = 0
    epsilon_high: NonNegative | None = None
    sapo_temperature_neg: Positive = 1
    sapo_temperature_pos: Positive = 1


class _DistillationRanges(_OptionRanges):
    beta: Annotated[NonNegative, Field(le=1)] = 1
    temperature: Positive = 1


_RANGES = dict.fromkeys(GRPO.losses, _PolicyRanges) | dict.fromkeys(DISTILL.losses, _DistillationRanges)


@cache
def packaged_losses() -> Mapping[str, Mapping[str, Any]]:
    """Each loss's name, with its `_target_` and its options' defaults."""
    losses = {name: dict(packaged(f"loss/{name}")) for name in choices_of("loss") if name != "custom"}
    losses["mix"] |= {"beta": None, "label_smoothing": None}  # Their defaults follow the members.
    return losses


def check_loss(settings: Settings) -> None:
    task, options = settings.task.spec, dict(settings.loss)
    target = options.pop("_target_", None)
    names = {loss["_target_"]: name for name, loss in packaged_losses().items()}
    if isinstance(target, str) and (name := names.get(target)):
        _check_task(name, task)
        left_over = inherited_options(settings) - packaged_losses()[name].keys()
        check_options(name, {key: value for key, value in options.items() if key not in left_over})
    elif not isinstance(target, str):
        raise NemoLiteError("The loss needs a class: set loss._target_=my_module.MyLoss.")
    elif target.startswith("nemo_lite."):
        advice = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(target, names, n=1))
        raise NemoLiteError(f"loss._target_={target} is not a public loss.{advice}")


def inherited_options(settings: Settings) -> set[str]:
    """Options of the task's default loss that stay in the config when the user sets only `loss._target_`."""
    defaults = packaged_losses()[settings.task.spec.losses[0]]
    if not defaults.keys() <= settings.loss.keys():
        return set()  # The section comes from another file than the default loss's.
    return {key for key, value in defaults.items() if settings.loss[key] == value}


def check_options(name: str, options: Mapping[str, Any]) -> None:
    defaults = packaged_losses()[name]
    if key := next((option for option in options if option not in defaults), None):
        known = ", ".join(option for option in defaults if option != "_target_") or "none"
        advice = f" {advice_for_key(key)}" if key in ("loss_type", "loss_weights") else ""
        raise NemoLiteError(f"loss.{key} is not an option of loss={name}. Its options are: {known}.{advice}")
    given = {key: value for key, value in options.items() if value is not None or defaults[key] is not None}
    if name == "mix":
        _check_mix(given)
    try:
        _RANGES.get(name, _OptionRanges).model_validate(given)
    except ValidationError as error:
        raise NemoLiteError(validation_message(error, prefix="loss.")) from None

    values, coefficient = {**defaults, **options}, "f_alpha_divergence_coef"
    if name == "exo_pair" and values["label_smoothing"] == 0:
        raise NemoLiteError("loss.label_smoothing must be above 0 for exo_pair, which takes its logarithm.")
    if values.get("desirable_weight") == values.get("undesirable_weight") == 0:
        raise NemoLiteError("loss.desirable_weight and loss.undesirable_weight cannot both be 0.")
    sets_coefficient = values.get(coefficient) != defaults.get(coefficient)
    if sets_coefficient and values["f_divergence_type"] != "alpha_divergence":
        raise NemoLiteError(
            f"loss.{coefficient} has no effect without loss.f_divergence_type=alpha_divergence."
        )


def _check_task(loss: str, task: TaskSpec) -> None:
    if loss not in task.losses:
        owner = next(other.name for other in TASKS.values() if loss in other.losses)
        raise NemoLiteError(
            f"loss={loss} is for task={owner}, not task={task.name}. The losses of task={task.name} are: "
            f"{', '.join(task.losses)}."
        )


def _check_mix(options: dict[str, Any]) -> None:
    shared = dict(options)
    weights = shared.pop("weights", None)
    if not isinstance(weights, dict) or not weights:
        raise NemoLiteError("loss=mix needs loss.weights, such as '+loss.weights={sigmoid:1.0,hinge:0.5}'.")
    choices = [name for name in DPO.losses if name != "mix"]
    if unknown := [name for name in weights if name not in choices]:
        advice = "set task.rpo_alpha" if unknown[0] == "sft" else f"the choices are {', '.join(choices)}"
        raise NemoLiteError(f"loss.weights.{unknown[0]} names no loss that a mix can hold: {advice}.")

    members = {name: packaged_losses()[name] for name in weights}
    for key in shared:
        if not any(key in member for member in members.values()):
            raise NemoLiteError(f"loss.{key} is not an option of any loss in the mix ({', '.join(members)}).")
    divergence = shared.get("f_divergence_type", "reverse_kl")
    for name, member in members.items():
        if divergence != "reverse_kl" and "f_divergence_type" not in member:
            raise NemoLiteError(f"loss.f_divergence_type={divergence} does not hold for {name}, in the mix.")
        check_options(name, {key: value for key, value in shared.items() if key in member})
