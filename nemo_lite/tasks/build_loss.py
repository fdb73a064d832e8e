"""Build the module that a config's `loss` section names. Its class may be a user's own."""

import inspect
from typing import Any

from hydra._internal.utils import _locate  # The public `get_class` would also log the error.
from hydra.utils import instantiate
from torch import nn

from nemo_lite.config.instantiate import escaped
from nemo_lite.config.loss_options import inherited_options
from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError


def build_loss(settings: Settings) -> nn.Module:
    options = dict(settings.loss)
    target = options.pop("_target_")
    factory = _import(target)
    if (accepted := _accepted_options(factory)) is not None:
        for key in sorted(options.keys() - accepted):
            if key not in inherited_options(settings):
                takes = ", ".join(accepted) or "no options"
                raise NemoLiteError(f"loss.{key} is not an option of {target}, which takes {takes}.")
            del options[key]
    try:  # Hydra resolves interpolations twice more, so the options are escaped twice.
        loss = instantiate({"_target_": factory, **escaped(escaped(options))}, _convert_="all")
    except Exception as error:
        raise NemoLiteError(f"loss._target_={target} could not be built: {_cause(error)}") from error
    if not isinstance(loss, nn.Module):
        raise NemoLiteError(f"loss._target_={target} must be a torch.nn.Module, not {type(loss).__name__}.")
    for name, parameter in loss.named_parameters():
        if parameter.requires_grad:
            raise NemoLiteError(
                f"loss._target_={target} has the parameter {name}, but only the model is trained. "
                "Make it a buffer."
            )
    return loss


def _import(target: str) -> Any:
    try:
        factory = _locate(target)
    except (ImportError, ValueError) as error:
        raise NemoLiteError(
            f"loss._target_={target} cannot be imported: {_cause(error)}. "
            "It is module.Class, where the module is installed or on PYTHONPATH."
        ) from error
    if not callable(factory):
        raise NemoLiteError(f"loss._target_={target} is a {type(factory).__name__}, not a class.")
    return factory


def _accepted_options(factory: Any) -> list[str] | None:
    """The names of the constructor's parameters, or None if it takes any name."""
    if isinstance(factory, type) and factory.__init__ is nn.Module.__init__:  # type: ignore[misc]
        return []  # This signature has **kwargs, but the constructor refuses them.
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:  # A callable that is written in C has no signature.
        return None
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    return list(parameters)


def _cause(error: BaseException) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {cause}"
