"""What a generator is asked, what it answers, and when a reply ends."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol

import numpy as np
import torch.distributed as dist

from nemo_lite.config.schema import GenerateSettings
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support.errors import NemoLiteError


class CacheTooSmall(NemoLiteError):
    pass


@dataclass(frozen=True)
class Request:
    """Neighbouring requests with the same prompt share its work."""

    prompt: list[int]
    max_new_tokens: int
    # A sampled reply has a random stream of its own, so it does not depend on its batch or its device.
    seed: tuple[int, ...]
    # A reply's earlier turns and their tools' results. They count toward `max_new_tokens`.
    begun: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # The end token is not among them, but those of a stop string are.
    is_cut: bool  # It reached its limit before an end token or a stop string.
    log_probs: list[float] = field(default_factory=list)  # One for each of the tokens.
    end: tuple[int, float] | None = None  # The end token, and its log-probability.
    entropy: float = 0.0  # The sum over all tokens that were drawn.
    # [tokens, layers, K]: the experts of every token that the model has read, from the prompt's first on.
    routes: np.ndarray | None = None

    @property
    def finish_reason(self) -> str:
        return "length" if self.is_cut else "stop"


@dataclass(frozen=True)
class Decoding:
    """What all requests of one call have in common."""

    settings: GenerateSettings
    stop_ids: Sequence[int] = ()
    # (a reply's last tokens, the tokens before them) -> their text. Only stop strings need it.
    decode: Callable[[list[int], list[int]], str] | None = None
    most_replies: int | None = None  # In flight on each copy of the model.
    most_tokens: int | None = None  # Of the prompts and replies in flight.
    watch: Callable[[list[int]], None] | None = None  # It is shown a reply each time that it grows.
    keeps_routes: bool = False
    # For several turns. All ranks call it between rounds, and it gives requests that go on from replies that
    # have ended, by their indices. If it is told that nothing else is left, it waits for some or gives none.
    follow_ups: Callable[[bool], dict[int, Request]] = lambda _is_idle: {}
    # For a chat. The prompt then stays in the cache, and a follow-up may extend it to this many tokens.
    longest_prompt: int | None = None


@dataclass
class Draft:
    """A reply as it grows."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropy: float = 0.0

    @property
    def room(self) -> int:
        return self.request.max_new_tokens - len(self.request.begun) - len(self.tokens)

    def extend(
        self, tokens: list[int], log_probs: list[float], entropies: list[float], decoding: Decoding
    ) -> Reply | None:
        """As `add` for each. The device waits meanwhile, so tokens that cannot end it go in at once."""
        may_end = (
            decoding.settings.stop or len(tokens) >= self.room or set(tokens).intersection(decoding.stop_ids)
        )
        if may_end or decoding.watch is not None or not math.isfinite(sum(log_probs)):
            replies = (self.add(*drawn, decoding) for drawn in zip(tokens, log_probs, entropies, strict=True))
            return next(filter(None, replies), None)
        self.tokens += tokens
        self.log_probs += log_probs
        self.entropy += sum(entropies)
        return None

    def add(self, token: int, log_prob: float, entropy: float, decoding: Decoding) -> Reply | None:
        """This returns the reply if the token ends it."""
        if not math.isfinite(log_prob):
            raise NemoLiteError("The model's outputs are not finite, so it cannot reply. Check its weights.")
        self.entropy += entropy
        if token in decoding.stop_ids:
            return Reply(self.tokens, False, self.log_probs, (token, log_prob), self.entropy)
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        if decoding.watch is not None:
            decoding.watch(self.tokens)
        has_stopped = bool(decoding.settings.stop) and self._has_stop_string(decoding)
        if has_stopped or not self.room:
            return Reply(self.tokens, not has_stopped, self.log_probs, None, self.entropy)
        return None

    def _has_stop_string(self, decoding: Decoding) -> bool:
        assert decoding.decode is not None
        stops = decoding.settings.stop
        reach = max(len(stop.encode()) for stop in stops)  # A token holds at least one byte.
        before = self.tokens[-2 * reach : -reach] or self.request.begun or self.request.prompt
        text = decoding.decode(self.tokens[-reach:], before)
        return any(stop in text for stop in stops)


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class Generator(Protocol):
    def __call__(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[dict[int, Reply]]:
        """Every rank calls it alike, and gets all replies as they finish, by their requests' indices."""


def all_replies(generator: Generator, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
    replies = {index: reply for some in generator(requests, decoding) for index, reply in some.items()}
    return [replies[index] for index in range(len(requests))]


def share_of(requests: Sequence[Request], copy: int, copies: int) -> dict[int, Request]:
    """The requests of one copy of the model. A prompt's samples stay together if there are enough prompts."""
    groups = [list(group) for _, group in groupby(enumerate(requests), lambda pair: pair[1].prompt)]
    if len(groups) < copies:
        groups = [[pair] for pair in enumerate(requests)]
    return dict(pair for group in groups[copy::copies] for pair in group)


def exchange(
    replies: dict[int, Reply], is_done: bool, group: dist.ProcessGroup
) -> tuple[dict[int, Reply], bool]:
    """All ranks' new replies, and whether all ranks are done."""
    if group.size() == 1:
        return replies, is_done
    reports = gather_objects((replies, is_done), group)
    return {key: each for some, _ in reports for key, each in some.items()}, all(done for _, done in reports)
