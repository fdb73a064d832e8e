"""A micro-batch that describes itself. Nothing about it is ever inferred from a pad id.

Its tokens are one flat line of slots, a slot for each sequence. Padded slots are equally long;
packed ones are as short as they can be. Padding only follows real tokens, so causal attention hides it.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_lite.batching.packing import Packing
from nemo_lite.batching.targets import LOG_PROB_SUMS, Targets, TokenTerms
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.support.numbers import round_up

_EMPTY: np.ndarray = np.zeros(0, np.int64)
FEW_KEYS = 3072  # Up to here our Triton attention kernel beats cuDNN. At 4,096 they are level.


@dataclass(frozen=True)
class AttentionSpans:
    """Query span i sees key span i, and its last query sees the last key."""

    query_bounds: Tensor
    key_bounds: Tensor
    lengths: list[tuple[int, int]]  # Each span's queries and keys, for the host.
    # This picks each span's keys from the CP ranks' tokens, joined in rank order. It is None where the keys
    # lie just as the queries do.
    key_index: Tensor | None
    # These two are set if prompts are shared. A prompt's token lies among the keys once for each answer.
    key_places: Tensor | None  # [tokens]: each token's first place among the keys
    next_copies: Tensor | None  # [keys]: the next place of the same token, or -1
    slot_bounds: Tensor  # These count the whole line, before CP splits it.
    longest_slot: int
    is_short: bool  # Whether the average query lies in a span of few keys.
    padded_rows: int | None  # The number of slots, if they are equally long.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """How many spans, queries and keys there are."""
        queries, keys = map(sum, zip(*self.lengths, strict=True))
        return len(self.lengths), queries, keys


@dataclass(frozen=True)
class MicroBatch:
    """What one CP rank holds of a micro-batch. Indices of tokens count only this rank's."""

    rows: Tensor  # The numbers of these rows within the step.
    sequences_per_row: int
    terms: TokenTerms
    tokens: Tensor
    positions: Tensor
    uses: Tensor  # How many sequences each token belongs to: 0 for padding, several for a shared prompt.
    # Each token's place among all the step's tokens, sequence after sequence. Padding has -1.
    origins: Tensor
    spans: AttentionSpans
    targets: Targets
    last_tokens: Tensor  # The index of each sequence's last token, or -1 if another CP rank holds it.
    routes: Tensor | None = None  # As in `TokenSequence`.
    teacher: Any = None  # In distillation, the teacher's outputs for the targets. They are on the device.

    def to(self, device: torch.device) -> "MicroBatch":
        return _moved(self, device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _moved(value: Any, device: torch.device) -> Any:
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: _moved(field, device) for name, field in vars(value).items()})  # type: ignore[misc]
    return send(value, device) if isinstance(value, Tensor) else value


@dataclass
class _Slot:
    start: int
    size: int
    tokens: np.ndarray
    prefix: np.ndarray  # The places, in an earlier slot, of the prompt that this one continues.


def build_micro_batch(
    examples: Sequence[Example],
    rows: list[int],
    packing: Packing,
    cp_rank: int,
    terms: TokenTerms = LOG_PROB_SUMS,
) -> MicroBatch:
    """Lay out `rows` of a step's `examples`. With no rows it is a filler, which has no target."""
    slots, places = _lay_out([examples[row] for row in rows], packing)
    length = slots[-1].start + slots[-1].size
    tokens, positions = np.zeros(length, np.int64), np.zeros(length, np.int64)
    for slot in slots:
        tokens[slot.start : slot.start + len(slot.tokens)] = slot.tokens
        positions[slot.start : slot.start + slot.size] = len(slot.prefix) + np.arange(slot.size)

    uses, origins = np.zeros(length, np.float32), np.full(length, -1)
    sequences = [sequence for example in examples for sequence in example.sequences]
    firsts = np.cumsum([0, *map(len, sequences)])
    per_row = len(examples[0].sequences) if examples else 1
    numbers = [row * per_row + index for row in rows for index in range(per_row)]
    for number, place in zip(numbers, places, strict=True):
        uses[place] += 1
        origins[place] = firsts[number] + np.arange(len(place))

    holdings = [_held_by(rank, slots, packing.layout.cp) for rank in range(packing.layout.cp)]
    held = holdings[cp_rank]
    local = np.full(length, -1)
    local[held] = np.arange(len(held))
    first_targets = np.cumsum([0, *(np.count_nonzero(each.is_target) for each in sequences)])[numbers]
    targets = Targets.of(
        [examples[row] for row in rows], [local[place] for place in places], first_targets.tolist(), terms
    )
    routes = _routes([sequences[number] for number in numbers], places, length)
    return MicroBatch(
        rows=_long(rows),
        sequences_per_row=per_row,
        terms=terms,
        tokens=_long(tokens[held]),
        positions=_long(positions[held]),
        uses=torch.from_numpy(uses[held]),
        origins=_long(origins[held]),
        spans=_attention_spans(slots, holdings, cp_rank, packing),
        targets=targets if packing.layout.cp == 1 else targets[targets.sources >= 0],
        last_tokens=_long([local[place[-1]] for place in places]),
        routes=None if routes is None else torch.from_numpy(routes[held]),
    )


def _routes(sequences: list[TokenSequence], places: list[np.ndarray], length: int) -> np.ndarray | None:
    if not sequences or sequences[0].routes is None:
        return None
    routes = np.full((length, *sequences[0].routes.shape[1:]), -1, np.int16)
    for sequence, place in zip(sequences, places, strict=True):
        assert sequence.routes is not None
        routes[place] = sequence.routes
    return routes


def _lay_out(examples: list[Example], packing: Packing) -> tuple[list[_Slot], list[np.ndarray]]:
    """The slots, and for each sequence the place of each of its tokens."""
    longest = max((len(sequence) for example in examples for sequence in example.sequences), default=1)
    slots, places, end, prefix, group = [], [], 0, _EMPTY, None
    for example in examples:
        if example.group is None or example.group != group:
            prefix, group = _EMPTY, example.group
        for sequence in example.sequences:
            own = sequence.tokens[len(prefix) :]
            places.append(np.concatenate([prefix, end + np.arange(len(own))]))
            if packing.packed:
                size = round_up(len(own), packing.layout.sequence_multiple)
            else:
                size = round_up(longest, packing.multiple)
            if size:
                slots.append(_Slot(end, size, own, prefix))
                end += size
            if packing.share_prompt:
                prefix = places[-1][: example.prompt_length]
    if (packing.packed or not slots) and (tail := packing.pack_length(end) - end):
        if slots and slots[-1].size > FEW_KEYS:  # Attention is fastest on one long span of a round length.
            slots[-1].size += tail
        else:
            slots.append(_Slot(end, tail, _EMPTY, _EMPTY))
    return slots, places


def _chunks(rank: int, slot: _Slot, cp: int) -> list[tuple[int, int]]:
    """An early and a late chunk, so that the CP ranks have equal attention work."""
    if cp == 1:
        return [(slot.start, slot.start + slot.size)]
    edges = list(pairwise(range(slot.start, slot.start + slot.size + 1, slot.size // (2 * cp))))
    return [edges[rank], edges[-1 - rank]]


def _held_by(rank: int, slots: list[_Slot], cp: int) -> np.ndarray:
    return np.concatenate([np.arange(*chunk) for slot in slots for chunk in _chunks(rank, slot, cp)])


def cp_order(sizes: list[int], cp: int) -> np.ndarray:
    """For slots of these sizes, where the CP ranks' tokens lie in the line, joined in rank order."""
    slots = [
        _Slot(stop - size, size, _EMPTY, _EMPTY) for size, stop in zip(sizes, accumulate(sizes), strict=True)
    ]
    return np.concatenate([_held_by(rank, slots, cp) for rank in range(cp)])


def _attention_spans(
    slots: list[_Slot], holdings: list[np.ndarray], cp_rank: int, packing: Packing
) -> AttentionSpans:
    spans, keys = [], []
    for slot in slots:
        for start, stop in _chunks(cp_rank, slot, len(holdings)):
            keys.append(np.concatenate([slot.prefix, np.arange(slot.start, stop)]))
            spans.append((stop - start, len(keys[-1])))
    key_index = key_places = next_copies = None
    if any(queries != seen for queries, seen in spans):
        key_index = _long(np.argsort(np.concatenate(holdings), kind="stable")[np.concatenate(keys)])
        if len(holdings) == 1:
            key_places, next_copies = map(_long, _link_copies(key_index.numpy()))
    return AttentionSpans(
        query_bounds=_bounds([queries for queries, _ in spans]),
        key_bounds=_bounds([seen for _, seen in spans]),
        lengths=spans,
        key_index=key_index,
        key_places=key_places,
        next_copies=next_copies,
        slot_bounds=_bounds([slot.size for slot in slots]),
        longest_slot=max(len(slot.prefix) + slot.size for slot in slots),
        is_short=sum(queries * seen for queries, seen in spans) <= FEW_KEYS * len(holdings[cp_rank]),
        padded_rows=None if packing.packed else len(slots),
    )


def _link_copies(key_index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`AttentionSpans.key_places` and `next_copies`."""
    by_token = np.argsort(key_index, kind="stable")
    is_first = np.diff(key_index[by_token], prepend=-1) > 0
    next_copies = np.full(len(key_index), -1)
    next_copies[by_token[:-1]] = np.where(is_first[1:], -1, by_token[1:])
    return by_token[is_first], next_copies


def _bounds(sizes: list[int]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *sizes], dtype=np.int32))


def _long(values: Any) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype=np.int64))
