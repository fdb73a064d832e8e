"""Continuous batching: which tokens go through the model next."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np

from nemo_lite.generation.pages import CacheSize, Pace, Pages, Segment
from nemo_lite.generation.requests import Decoding, Draft, Reply, Request
from nemo_lite.generation.sampling import stream_key


@dataclass(eq=False)
class Sample:
    index: int
    prompt: Segment
    own: Segment
    draft: Draft
    key: list[int]


@dataclass(frozen=True)
class Piece:
    """The next tokens of one segment."""

    segment: Segment
    count: int
    sample: Sample | None  # A prompt's piece has none.


@dataclass(frozen=True)
class Work:
    pieces: list[Piece]
    steps: int  # With 0 the pieces only fill the cache. Otherwise each is one token, and this many follow.


@dataclass(frozen=True)
class Result:
    # For each piece of a step: its tokens, their log-probabilities and the entropies.
    drawn: list[list[list[float]]]
    routes: np.ndarray | None = None  # [the work's tokens, steps, layers, K]


class Scheduler:
    """Requests start in their order. If the cache runs out, the youngest wait and are then read in again."""

    def __init__(self, requests: dict[int, Request], decoding: Decoding, size: CacheSize, pace: Pace) -> None:
        self.pages = Pages(size, pace)
        self._decoding, self._pace, self._most_running = decoding, pace, size.replies
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []
        self._prompts: dict[Segment, None] = {}  # Those that hold a seat. A set's order would differ by rank.
        prompt_piece, self._own_piece = (pace.piece(list(size.pages), kind) for kind in (True, False))
        self._prompt_of: dict[int, Segment] = {}
        for tokens, group in groupby(requests, lambda index: requests[index].prompt):
            self._prompt_of |= dict.fromkeys(group, Segment(tokens[:-1], 0, prompt_piece))
        self.add(requests)

    def add(self, requests: dict[int, Request]) -> None:
        """Those that go on from another scheduler's replies are passed over."""
        for index, request in requests.items():
            if (prompt := self._prompt_of.get(index)) is not None:
                if self._decoding.longest_prompt:
                    prompt.tokens = request.prompt[:-1]
                own = Segment(request.prompt[-1:] + request.begun, len(prompt.tokens), self._own_piece)
                self._waiting.append(Sample(index, prompt, own, Draft(request), stream_key(request.seed)))

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self._running)

    def next_work(self) -> Work:
        self._admit()
        if pieces := self._unread():
            return Work(pieces, 0)
        steps = min(max((each.draft.room for each in self._running), default=0), self._pace.burst)
        while not self.pages.reserve({each.own: each.own.cached + steps for each in self._running}):
            self._waiting.appendleft(youngest := self._running.pop())
            self._release([youngest])
        return Work([Piece(each.own, 1, each) for each in self._running], steps if self._running else 0)

    def record(self, work: Work, result: Result) -> dict[int, Reply]:
        """Take what each piece has drawn, and return the replies that this ends."""
        ended: dict[Sample, Reply] = {}
        first = 0
        for row, piece in enumerate(work.pieces):
            if result.routes is not None:
                routes = result.routes[first : first + piece.count]
                piece.segment.note_routes(routes.reshape(-1, *routes.shape[2:]))
            first += piece.count
            piece.segment.cached += work.steps or piece.count
            if not work.steps or (sample := piece.sample) is None:
                continue
            numbers, log_probs, entropies = result.drawn[row]
            sample.own.tokens += (tokens := list(map(int, numbers)))
            if reply := sample.draft.extend(tokens, log_probs, entropies, self._decoding):
                ended[sample] = reply if result.routes is None else _with_routes(reply, sample)
        if ended:
            self._running = [each for each in self._running if each not in ended]
            self._release(list(ended))
        return {sample.index: reply for sample, reply in ended.items()}

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most_running:
            prompt, own = self._waiting[0].prompt, self._waiting[0].own
            lengths = {prompt: len(prompt.tokens), own: len(own.tokens) + self._pace.burst}
            # A page is left for each running sample, or the new one would soon have to go again.
            if not self.pages.reserve(lengths, spare=len(self._running)):
                return
            self._prompts[prompt] = None
            self._running.append(self._waiting.popleft())

    def _unread(self) -> list[Piece]:
        """What the running samples still need in the cache before they can draw."""
        pieces: dict[Segment, Piece] = {}
        room = self._pace.prefill
        for sample in self._running:
            if unread := len(sample.prompt.tokens) - sample.prompt.cached:
                segment, owner = sample.prompt, None
            else:
                segment, owner, unread = sample.own, sample, len(sample.own.tokens) - 1 - sample.own.cached
            if segment not in pieces and (count := min(unread, segment.piece, room)):
                pieces[segment] = Piece(segment, count, owner)
                room -= count
        return list(pieces.values())

    def _release(self, samples: list[Sample]) -> None:
        for sample in samples:
            self.pages.release(sample.own)
        if self._decoding.longest_prompt:
            return
        needed = {each.prompt for each in (*self._running, *islice(self._waiting, 1))}
        for prompt in [each for each in self._prompts if each not in needed]:
            self.pages.release(prompt)
            del self._prompts[prompt]


def _with_routes(reply: Reply, sample: Sample) -> Reply:
    """The device may have run past the reply's end, and the model never reads its last token."""
    request = sample.draft.request
    read = len(request.prompt) + len(request.begun) + len(reply.tokens) - (reply.end is None)
    return replace(reply, routes=np.concatenate(sample.prompt.routes + sample.own.routes)[:read])
