"""Where the packaged configs are, and what is special about some of their groups and keys."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

ONE_CHOICE_GROUPS = ("task", "loss", "precision", "peft", "logger")
# The values of these keys are names, even when they look like numbers.
NAME_KEYS = re.compile(
    r"\+*(output_dir|cache_dir|resume|model\.(path|revision|reference|teacher)"
    r"|data\.(train|val|test|chat_template|columns\..+))"
)


def choices_of(group: str) -> list[str]:
    return sorted(file.stem for file in CONF_DIR.glob(f"{group}/*.yaml"))


@cache
def packaged(name: str) -> Any:
    """The content of a packaged file, such as "task/dpo", or None. All callers share it, so none edits it."""
    file = CONF_DIR / f"{name}.yaml"
    return OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else None
