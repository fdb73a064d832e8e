"""A user's function or class, by its import path."""

import pkgutil
from typing import Any

from nemo_lite.support.errors import NemoLiteError


def imported(key: str, target: Any, form: str = "module.name") -> Any:
    """`target` is an import path, or what one would name."""
    try:
        return pkgutil.resolve_name(target) if isinstance(target, str) else target
    except Exception as error:  # The module's own code may raise anything.
        raise NemoLiteError(
            f"{key}: {target} cannot be imported ({type(error).__name__}: {error}). It is {form}, where "
            "the module is installed, on PYTHONPATH or in the working directory."
        ) from None
