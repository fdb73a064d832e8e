"""Which parts of the cache each run of tokens holds, and how large the cache is. This is all on the host.

A prompt and each of its samples are separate segments, so that the samples share the prompt's pages. A
sample begins with its prompt's last token, so a pass over a prompt needs no logits.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from nemo_lite.families.architecture import Architecture
from nemo_lite.families.layers import Attention
from nemo_lite.generation.requests import CacheTooSmall, Request
from nemo_lite.parallel.layout import Layout

# Padding writes to seat 0 and page 0. The recurrent state of seat 1 stays zero, for new prompts to copy.
PADDING_SEAT, BLANK_SEAT = 0, 1
SHARE_FOR_THE_CACHE = 0.8  # Of the free memory.


def cache_bytes(model: Architecture, layout: Layout, value_bytes: int) -> tuple[dict[Attention, int], int]:
    """What a token takes under each kind of attention, and what a seat's recurrent states take.

    The cache is the same on all stages, so each kind of layer counts as often as on its fullest stage.
    """
    layers, counts = model.layers, Counter[object]()
    for stage in range(layout.pp):
        counts |= Counter(layers[index].attention for index in layout.layers_of(stage, len(layers)))
    token_bytes, seat_bytes = {}, 0
    for mixer in dict.fromkeys(layer.attention for layer in layers):
        shapes = mixer.cache_shapes(1, layout.tp)
        one = sum(math.prod(shape) * (4 if is_fp32 else value_bytes) for shape, is_fp32 in shapes)
        if isinstance(mixer, Attention):
            token_bytes[mixer] = one * counts[mixer]
        else:
            seat_bytes += one * counts[mixer]
    return token_bytes, seat_bytes


@dataclass(frozen=True)
class Pace:
    """The sizes in which work is done."""

    page: int  # tokens
    prefill: int  # The most tokens in one pass over prompts.
    burst: int  # The steps that the device takes before the host looks at their tokens.
    replies: int  # The most in flight.

    def piece(self, kinds: Sequence[Attention], is_prompt: bool) -> int:
        """The most tokens that one segment adds in one pass. A window's cache needs room for them too."""
        windows = [kind.scores.window for kind in kinds if kind.scores.window]
        if not windows:
            return self.prefill
        return min(max(*windows, 8 * self.page), self.prefill) if is_prompt else self.page

    def pages(self, kind: Attention, length: int, piece: int) -> int:
        """Under a window, a segment's pages are a ring."""
        reach = (kind.scores.window or math.inf) + max(piece, self.burst)
        return math.ceil(min(length, reach) / self.page)


@dataclass(eq=False)
class Segment:
    tokens: list[int]
    start: int  # The position of its first token.
    piece: int
    seat: int | None = None  # Its row in the page tables, and among the recurrent states.
    cached: int = 0  # How many of its tokens the cache holds.
    pages: dict[Attention, list[int]] = field(default_factory=dict)
    routes: list[np.ndarray] = field(default_factory=list)  # Its tokens' experts, in stretches.
    routed: int = 0  # How many tokens those are.

    def note_routes(self, routes: np.ndarray) -> None:
        """They are those of the tokens after the cached ones. A token that is read again keeps its first."""
        if len(new := routes[self.routed - self.cached :]):
            self.routes.append(new)
            self.routed += len(new)


@dataclass(frozen=True)
class CacheSize:
    pages: dict[Attention, int]  # Layers of one kind have the same page table.
    replies: int
    seats: int
    longest: int  # The most tokens in one segment.
    samples: int  # The most that one prompt has.

    @classmethod
    def fit(
        cls,
        requests: Sequence[Request],
        pace: Pace,
        token_bytes: dict[Attention, int],
        seat_bytes: int,
        room: float,
        most_tokens: int | None,
    ) -> "CacheSize":
        """As much as the requests can use, or else as much as fits in `room` bytes."""
        kinds = list(token_bytes)
        runs = [(len(prompt), list(group)) for prompt, group in groupby(requests, lambda each: each.prompt)]
        replies = max(min(pace.replies, len(requests), int(room / 4 / (seat_bytes or 1))), 1)
        seats = replies + min(len(runs), replies + 1) + 2
        prompts = np.array([length - 1 for length, group in runs for _ in group], int)
        answers = np.array([each.max_new_tokens + pace.burst for each in requests], int)
        firsts = np.cumsum([0, *(len(group) for _, group in runs)])[:-1]

        def pages_of(kind: Attention, lengths: np.ndarray, is_prompt: bool) -> np.ndarray:
            distinct, places = np.unique(lengths, return_inverse=True)
            piece = pace.piece(kinds, is_prompt)
            return np.array([pace.pages(kind, length, piece) for length in distinct], int)[places]

        least, wanted = {}, {}
        for kind in kinds:
            for_prompts, for_answers = pages_of(kind, prompts, True), pages_of(kind, answers, False)
            least[kind] = 1 + int((for_prompts + for_answers).max(initial=0))
            most = np.sort(for_prompts[firsts])[-replies - 1 :].sum() + np.sort(for_answers)[-replies:].sum()
            most = min(most + replies + 1, (most_tokens or math.inf) / pace.page)
            wanted[kind] = max(int(most), least[kind])
        least_bytes, wanted_bytes = (
            seats * seat_bytes + sum(pages[kind] * pace.page * token_bytes[kind] for kind in kinds)
            for pages in (least, wanted)
        )
        if least_bytes > room:
            raise CacheTooSmall(
                f"The longest prompt and its reply need {least_bytes / 2**30:.1f} GiB of cache, and "
                f"{max(room, 0) / 2**30:.1f} GiB are free. Lower data.max_length or generate.max_new_tokens, "
                "or split the model with parallel.tp or parallel.pp."
            )
        share = min((room - least_bytes) / max(wanted_bytes - least_bytes, 1), 1)
        pages = {kind: least[kind] + int(share * (wanted[kind] - least[kind])) for kind in kinds}
        longest = int(max(prompts.max(initial=0), answers.max(initial=pace.burst)))
        return cls(pages, replies, seats, longest, max((len(group) for _, group in runs), default=1))


class Pages:
    """Hands out seats and pages. A segment's token i lies in the page `tables[kind][seat, i // page]`."""

    def __init__(self, size: CacheSize, pace: Pace) -> None:
        self._pace, self._width = pace, size.longest // pace.page + 1
        self.tables = {kind: np.zeros((size.seats, self._width), np.int32) for kind in size.pages}
        # The lowest go first, as a CPU's memory costs nothing until it is touched.
        self._free = {kind: list(range(count - 1, 0, -1)) for kind, count in size.pages.items()}
        self._seats = list(range(size.seats - 1, BLANK_SEAT, -1))

    def reserve(self, lengths: dict[Segment, int], spare: int = 0) -> bool:
        """Give each segment room for that many tokens, or do nothing if fewer than `spare` pages remain."""
        missing = {
            kind: [
                max(self._pace.pages(kind, length, each.piece) - len(each.pages.get(kind, ())), 0)
                for each, length in lengths.items()
            ]
            for kind in self._free
        }
        if any(sum(counts) + spare > len(self._free[kind]) for kind, counts in missing.items()):
            return False
        for segment in lengths:
            if segment.seat is None:
                segment.seat = self._seats.pop()
        for kind, counts in missing.items():
            for segment, count in zip(lengths, counts, strict=True):
                if count:
                    pages = segment.pages.setdefault(kind, [])
                    pages += [self._free[kind].pop() for _ in range(count)]
                    self.tables[kind][segment.seat] = np.resize(pages, self._width)  # It repeats the ring.
        return True

    def release(self, segment: Segment) -> None:
        assert segment.seat is not None
        for kind, pages in segment.pages.items():
            self._free[kind] += pages
        self._seats.append(segment.seat)
        segment.seat, segment.cached, segment.pages = None, 0, {}
