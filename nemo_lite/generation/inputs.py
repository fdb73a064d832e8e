"""The scheduler's work as the tensors of one pass."""

import math
from dataclasses import dataclass
from itertools import accumulate, batched, groupby

import numpy as np
import torch
from torch import Tensor

from nemo_lite.backends.base import TILE_FIELDS
from nemo_lite.families.layers import Attention
from nemo_lite.generation.pages import BLANK_SEAT, PADDING_SEAT, Segment
from nemo_lite.generation.scheduler import Piece, Work
from nemo_lite.support.numbers import round_up

# The rows of `Inputs.per_token`. After them, each kind of attention has one with the counts of parts.
TOKEN, POSITION, START, SEAT, KEY, PARTS = 0, 1, 2, 3, slice(4, 6), 6
_PROGRAMS = 1024  # A step's keys are cut into about this many tiles x heads, which fills a GPU.
_MOST_PARTS = 32  # Of one query's keys, in a step.


@dataclass(frozen=True)
class Tiling:
    """How one kind of attention is cut into tiles: some queries, and the keys that they read together."""

    kind: Attention
    kv_heads: int  # on this rank
    queries: int  # The most in one tile.
    parts: int

    @classmethod
    def of(cls, kind: Attention, tp: int, samples: int | None) -> "Tiling":
        """`samples` of one prompt take their steps together. It is None for a pass that fills the cache."""
        kv_heads = kind.cached_heads(tp)
        group = 1 << (kind.heads // tp // kv_heads - 1).bit_length()
        most = max(min(16_384 // kind.cached_value_dim, 128 if samples is None else 64) // group, 1)
        return cls(kind, kv_heads, min(most, samples or most), 2 if samples is None else _MOST_PARTS)


@dataclass(frozen=True)
class Inputs:
    per_token: Tensor  # [fields, tokens]
    tiles: Tensor  # [kinds, tiles, TILE_FIELDS]
    sizes: list[int]  # Of the pieces, and then of the padding.
    state_copies: list[tuple[int, int]]  # The seats that segments begin from, and their own.

    @classmethod
    def of(cls, work: Work, tilings: list[Tiling], page: int, length: int) -> "Inputs":
        """The tokens are padded to `length`."""
        sizes = [piece.count for piece in work.pieces]
        firsts = list(accumulate(sizes, initial=0))
        fields = np.zeros((PARTS + len(tilings), length), np.int64)
        fields[SEAT], real = PADDING_SEAT, firsts[-1]
        tokens, shared, copies = [], [], []
        for piece, first in zip(work.pieces, firsts, strict=False):
            segment, sample = piece.segment, piece.sample
            tokens += segment.tokens[segment.cached : segment.cached + piece.count]
            offset = segment.start + segment.cached - first
            shared.append((offset, segment.start, segment.seat, *(sample.key if sample else (0, 0))))
            if not segment.cached:
                source = sample.prompt.seat if sample and sample.prompt.tokens else BLANK_SEAT
                copies.append((source or BLANK_SEAT, segment.seat or PADDING_SEAT))
        if real:
            fields[TOKEN, :real], fields[POSITION:PARTS, :real] = tokens, np.array(shared).repeat(sizes, 0).T
            fields[POSITION, :real] += np.arange(real)

        positions, reads = fields[POSITION].tolist(), _reads(work.pieces, firsts)
        by_kind = []
        for row, tiling in enumerate(tilings, PARTS):
            by_kind.append(_tiles(reads, positions, max(work.steps - 1, 0), tiling, page, fields[row]))
        tiles = np.zeros((len(tilings), max(map(len, by_kind), default=0), TILE_FIELDS), np.int32)
        for target, found in zip(tiles, by_kind, strict=True):
            target[: len(found)] = np.reshape(found, (-1, TILE_FIELDS))
        sizes += [length - real] * (length > real)
        return cls(torch.from_numpy(fields), torch.from_numpy(tiles), sizes, copies)


def _reads(pieces: list[Piece], firsts: list[int]) -> list[tuple[range, Segment, bool]]:
    """Which queries read which segment, and whether it is their own. A prompt's samples read it together."""
    queries = [range(first, first + piece.count) for piece, first in zip(pieces, firsts, strict=False)]
    reads = []
    pairs = zip(pieces, queries, strict=True)
    for prompt, group in groupby(pairs, lambda pair: pair[0].sample and pair[0].sample.prompt):
        ranges = [each for _, each in group]
        # The queries of a tile must agree in their parts so far, so longer pieces are not joined.
        if all(len(each) == 1 for each in ranges):
            ranges = [range(ranges[0].start, ranges[-1].stop)]
        if isinstance(prompt, Segment):
            reads += [(each, prompt, False) for each in ranges]
    return reads + [(each, piece.segment, True) for piece, each in zip(pieces, queries, strict=True)]


def _tiles(
    reads: list[tuple[range, Segment, bool]],
    positions: list[int],
    later_steps: int,
    tiling: Tiling,
    page: int,
    part_counts: np.ndarray,
) -> list[tuple[int, ...]]:
    """The tiles cover what the queries will see in `later_steps` too. This fills in `part_counts`."""
    window, spans = tiling.kind.scores.window, []
    for queries, segment, is_own in reads:
        for some in batched(queries, tiling.queries):
            seen = positions[some[0] : some[-1] + 1]
            low = max(min(seen) - segment.start - window + 1, 0) // page * page if window else 0
            high = seen[-1] + later_steps + 1 - segment.start if is_own else len(segment.tokens)
            if high > low:
                spans.append((some[0], len(some), segment, low, high))
    lengths = [high - low for *_, low, high in spans]
    # A query has two spans at the most, so each may take half of the parts.
    shortest = math.ceil(max(lengths, default=1) / (tiling.parts // 2))
    size = round_up(max(shortest, min(sum(lengths) * tiling.kv_heads // _PROGRAMS, 16 * page)), page)
    tiles, counts = [], [0] * len(positions)
    for first, count, segment, low, high in spans:
        starts, part = range(low, high, size), counts[first]
        tiles += [
            (first, count, segment.seat or 0, segment.start, start, min(start + size, high), part + number)
            for number, start in enumerate(starts)
        ]
        counts[first : first + count] = [part + len(starts)] * count
    part_counts[:] = counts
    return sorted(tiles, key=lambda tile: tile[4] - tile[5])  # The longest start first.
