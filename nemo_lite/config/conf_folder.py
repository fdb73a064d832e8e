"""Where the packaged configs are, and what is special about some of their groups and keys."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

ONE_CHOICE_GROUPS = ("task", "loss", "precision", "peft", "logger")
# The values of these keys are names, even when they look like numbers.
NAME_KEYS = re.compile(
    r"\+*(output_dir|cache_dir|resume|model\.(path|revision|reference)"
    r"|data\.(train|val|test|chat_template|columns\..+))"
)
