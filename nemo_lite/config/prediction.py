"""Which keys `predict` reads. It shares its config with `train`, and refuses the others."""

from collections.abc import Iterator
from typing import Any

from nemo_lite.config.compose import load_config
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError

# A section is read whole, but for the keys named here; None means none of it.
_UNREAD: dict[str, set[str] | None] = {
    "task": {"rpo_alpha", "problem_type"},
    "model": {"random_init", "reset_head", "recompute", "reference", "router_aux_loss_coef"},
    "data": {"train", "val", "val_fraction", "train_on"},
    "parallel": {"overlap_grad_reduce", "overlap_param_gather"},
    **dict.fromkeys(("peft", "loss", "optim", "callbacks", "checkpoint", "resume", "sweep_metric")),
}
_READ_OF_TRAINER = {"accelerator", "devices", "num_nodes", "enable_progress_bar"}


def refuse_training_options(settings: Settings) -> None:
    if settings.model.path is None:
        raise NemoLiteError("Set model.path to the hf/ folder of a run with task=seq_cls or task=reward.")
    if settings.precision.scaling == "delayed":
        raise NemoLiteError("precision.scaling=delayed takes its scales from training steps: use current.")
    untouched = load_config([f"task={settings.task.name}"])
    untouched.model.path = escaped(settings.model.path)  # the default optim.lr follows it
    defaults, values = parse(untouched).model_dump(), settings.model_dump()
    if changed := list(_changed(values, defaults)):
        raise NemoLiteError(f"predict does not train, so it has no use for {', '.join(changed)}.")


def _changed(values: dict[str, Any], defaults: dict[str, Any]) -> Iterator[str]:
    for name, keys in (_UNREAD | {"trainer": values["trainer"].keys() - _READ_OF_TRAINER}).items():
        value, default = values[name], defaults[name]
        if isinstance(value, dict):
            yield from (f"{name}.{key}" for key in sorted(keys or value) if value[key] != default.get(key))
        elif value != default:
            yield name
    if values["logger"] and values["logger"].get("_target_") != defaults["logger"]["_target_"]:
        yield "logger"
