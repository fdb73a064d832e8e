"""Class names that were probably not meant to be classes of their own."""

import re
import unicodedata

from nemo_lite.data.values import show

_TRUTH_WORDS = {"true", "false", "yes", "no"}


def spelling_notes(places: dict[str, str]) -> list[str]:
    """`places` has each label's first place. Names are never merged: `US` and `us` may be two classes."""
    notes: dict[str, str] = {}
    first_spelling: dict[str, str] = {}
    for name, place in places.items():
        core = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")
        other = first_spelling.setdefault(core, name)
        if other != name and core not in _TRUTH_WORDS:
            notes.setdefault("twin", f"{place}: the label {show(name)} is another class than {show(other)}.")
        parts = [part.strip() for part in re.split("[,;|]", name)]
        if len(parts) > 1 and all(part in places and not part.isdigit() for part in parts):
            notes.setdefault(
                "list", f'{place}: the label {show(name)} is one class. Several are written as ["a", "b"].'
            )
    return list(notes.values())
