"""What to tell a user who writes another trainer's option. The manual's page is the one table of them."""

import re

from nemo_lite.config.conf_folder import CONF_DIR

_PAGE = CONF_DIR.parent / "docs" / "other-trainers.md"


def advice_for(name: str) -> str | None:
    """`name` is an option, or a choice such as `task=orpo`."""
    for theirs, ours in re.findall(r"^\|(.*)\| (.+) \|$", _PAGE.read_text("utf-8"), re.MULTILINE):
        if f"`{name}`" in theirs:
            return f"Here: {ours.replace('`', '')}."
    return None


def advice_for_key(key: str) -> str | None:
    """Other trainers' options have no groups, so only the last part of the key counts."""
    return advice_for("model" if key == "model.name" else key.rpartition(".")[2].replace("-", "_"))
