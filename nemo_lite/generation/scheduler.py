"""Continuous batching: which tokens go through the model next."""

from collections import deque
from dataclasses import dataclass
from itertools import groupby, islice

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


class Scheduler:
    """Requests start in their order. If the cache runs out, the youngest wait and are then read in again."""

    def __init__(self, requests: dict[int, Request], decoding: Decoding, size: CacheSize, pace: Pace) -> None:
        self.pages = Pages(size, pace)
        self._decoding, self._pace, self._most_running = decoding, pace, size.replies
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []
        self._prompts: dict[Segment, None] = {}  # Those that hold a seat. A set's order would differ by rank.
        prompt_piece, own_piece = (pace.piece(list(size.pages), is_prompt) for is_prompt in (True, False))
        for tokens, group in groupby(requests.items(), lambda pair: pair[1].prompt):
            prompt = Segment(tokens[:-1], 0, prompt_piece)
            for index, request in group:
                own = Segment(tokens[-1:], len(tokens) - 1, own_piece)
                self._waiting.append(Sample(index, prompt, own, Draft(request), stream_key(request.seed)))

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self._running)

    def next_work(self) -> Work:
        self._admit()
        if pieces := self._unread():
            return Work(pieces, 0)
        left = (each.draft.request.max_new_tokens - len(each.draft.tokens) for each in self._running)
        steps = min(max(left, default=0), self._pace.burst)
        while not self.pages.reserve({each.own: each.own.cached + steps for each in self._running}):
            self._waiting.appendleft(youngest := self._running.pop())
            self._release([youngest])
        return Work([Piece(each.own, 1, each) for each in self._running], steps if self._running else 0)

    def record(self, work: Work, tokens: list[list[int]], log_probs: list[list[float]]) -> dict[int, Reply]:
        """Take what each piece has drawn, and return the replies that this ends."""
        ended: dict[Sample, Reply] = {}
        for row, piece in enumerate(work.pieces):
            piece.segment.cached += work.steps or piece.count
            if not work.steps or (sample := piece.sample) is None:
                continue
            sample.own.tokens += tokens[row]
            for token, log_prob in zip(tokens[row], log_probs[row], strict=True):
                if reply := sample.draft.add(token, log_prob, self._decoding):
                    ended[sample] = reply
                    break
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
        needed = {each.prompt for each in (*self._running, *islice(self._waiting, 1))}
        for prompt in [each for each in self._prompts if each not in needed]:
            self.pages.release(prompt)
            del self._prompts[prompt]
