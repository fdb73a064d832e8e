"""Rows that are tokenized already: `input_ids`, with `labels` or TRL's masks."""

from itertools import compress, pairwise
from typing import Any

from nemo_lite.data.values import RowFault, show, structure

IGNORED = -100  # In `labels`, it marks a token that is no target.


def read_token_row(values: dict[str, Any]) -> None:
    """Leave `input_ids` without padding, and fold the masks into `label`, which has one entry for each id."""
    ids = values["input_ids"] = _integers(values["input_ids"], "input_ids")
    for name in ("completion_mask", "assistant_masks"):
        if name in values:
            mask = _mask(values.pop(name), name, ids)
            labels = _one_for_each(values.get("label", ids), "labels", ids)
            values["label"] = [
                label if is_target else IGNORED for label, is_target in zip(labels, mask, strict=True)
            ]
    if "attention_mask" in values:
        is_real = _mask(values.pop("attention_mask"), "attention_mask", ids)
        for field in ("input_ids", "label"):
            if isinstance(values.get(field), list) and len(values[field]) == len(ids):
                values[field] = list(compress(values[field], is_real))


def is_packed(record: dict[str, Any]) -> bool:
    """Whether the row packs several sequences. We would let them attend to each other, so it is refused."""
    lengths, bounds, positions = (
        value if isinstance(value := record.get(name), list) else []
        for name in ("seq_lengths", "cu_seqlens", "position_ids")
    )
    return len(lengths) > 1 or len(bounds) > 2 or list(pairwise(positions)).count((0, 1)) > 1


def targets_of(ids: list[int], labels: Any) -> list[bool]:
    for position, (id_, label) in enumerate(zip(ids, _one_for_each(labels, "labels", ids), strict=True)):
        if label not in (id_, IGNORED):
            raise RowFault(
                f"labels has {label} at position {position}, where input_ids has {id_}. "
                f"Each label must be its own token, not shifted, or else {IGNORED}"
            )
    return [label != IGNORED for label in labels]


def _integers(value: Any, name: str) -> list[int]:
    value = structure(value, name)
    if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
        raise RowFault(f"{name} must be a list of integers, but is {show(value)}")
    return value


def _mask(value: Any, name: str, ids: list[int]) -> list[int]:
    """Some trainers number the sequences of a packed row in its mask. Such a row is refused."""
    if not set(mask := _one_for_each(value, name, ids)) <= {0, 1}:
        raise RowFault(f"{name} must hold only 0 and 1. If the row is packed, give each sequence its own row")
    return mask


def _one_for_each(value: Any, name: str, ids: list[int]) -> list[int]:
    if len(value := _integers(value, name)) != len(ids):
        raise RowFault(f"{name} has {len(value):,} entries, but input_ids has {len(ids):,}")
    return value
