"""Which split of a data set a key takes."""

from collections.abc import Iterable

from nemo_lite.data.rows.values import listed
from nemo_lite.support.errors import NemoLiteError

_USUAL_SPLITS = {"train": ["train"], "val": ["validation", "val", "valid", "dev"], "test": ["test"]}


def choose_split(key: str, name: str, wanted: str | None, available: Iterable[str]) -> str:
    splits = [str(split) for split in available]
    candidates = [wanted] if wanted else _USUAL_SPLITS[key.removeprefix("data.")]
    for split in candidates:
        if split in splits:
            return split
    raise NemoLiteError(
        f"{key}: {name} has no split {candidates[0]!r}. It has {listed(splits)}; name one as {name}:SPLIT."
    )
