"""Build the parts that a config names by `_target_`."""

import re
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from nemo_lite.support.errors import NemoLiteError


def instantiate(key: str, part: dict[str, Any], kind: Any = object) -> Any:
    if "_target_" not in part:
        raise NemoLiteError(f"{key} needs a _target_: the import path of a class.")
    try:
        # Hydra resolves interpolations twice more, so the resolved values are escaped twice.
        built = hydra.utils.instantiate(escaped(escaped(part)), _convert_="all")
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise NemoLiteError(
            f"{key}: cannot build {part['_target_']} ({type(cause).__name__}: {cause})."
        ) from None
    if not isinstance(built, kind):
        raise NemoLiteError(f"{key}: {part['_target_']} is not a {kind.__name__}.")
    return built


def escaped(value: Any) -> Any:
    """Resolved values, written so that OmegaConf does not interpolate them again."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
