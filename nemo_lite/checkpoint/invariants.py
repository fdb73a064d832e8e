"""Resume invariants: by config key, the values that a resumed run may not change."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from nemo_lite.config.migrate import old_meaning
from nemo_lite.support.errors import NemoLiteError

ResumeInvariants = Annotated[dict[str, Any], Field(alias="maths")]  # The alias is their stored name.
# These invariants are hashes or long lists, so a message says what their change means.
_MEANING_OF_A_CHANGE = {
    "model.path": "another model",
    "model.reference": "another reference model",
    "data.train": "other training rows, or another tokenizer or chat template",
    "data.val": "other validation rows",
    "the labels": "other classes",
    "model.teacher": "another teacher",
    "the rows' columns": "data.train has been edited",
    "the tools": "they have other names, arguments or descriptions",
}
# This entry may change. It holds hashes of the rows' files, which tell changed rows from corrected tokens.
ORIGINS = "data.origins"
# These change when a newer version tokenizes the same rows differently.
DEPEND_ON_TOKENS = ("data.train", "data.val", "the sizes of the sources")


def check_same_invariants(
    before: dict[str, Any], now: dict[str, Any], folder: Path, but: Iterable[str] = ()
) -> None:
    keys = [key for key in before | now if key not in (ORIGINS, *but)]
    if changes := describe_changes(before, now, keys):
        raise NemoLiteError(
            f"Cannot resume from {folder}, because a resume invariant has changed: {changes}. "
            "Restore the old values, or start a new run in another output_dir."
        )


def describe_changes(before: dict[str, Any], now: dict[str, Any], keys: Iterable[str]) -> str:
    """If a stored run lacks a key, that key was added later, and its schema default applies."""
    values = {key: (before.get(key, old_meaning(key)), now.get(key, old_meaning(key))) for key in keys}
    return "; ".join(
        f"{key} ({_MEANING_OF_A_CHANGE.get(key, f'{old} before, {new} now')})"
        for key, (old, new) in values.items()
        if old != new
    )
