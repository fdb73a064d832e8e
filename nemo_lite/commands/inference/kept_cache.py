"""A chat's turns as one long call of the generator, so that each turn reads only what is new."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from nemo_lite.generation.requests import CacheTooSmall, Decoding, Generator, Reply, Request

# A later prompt may write the end of this one in another way, such as without its opened thought. So these
# last tokens are not kept.
_UNSETTLED_TOKENS = 16
_LEAST_ROOM = 1024  # Tokens for later turns.


@contextmanager
def keeping_cache(loaded: AbstractContextManager[Generator]) -> Iterator[Generator]:
    """Each call must have one request, and only `watch` may differ between their decodings."""
    with loaded as generator, closing(_Turns(generator)) as turns:
        yield turns


class _Turns:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._call: Any = None  # It waits after its latest reply, with the cache of `_latest.prompt`.
        self._latest, self._room = Request([], 0, ()), 0
        self._waiting: dict[int, Request] = {}

    def __call__(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[dict[int, Reply]]:
        (whole,) = requests
        cut = max(len(whole.prompt) - _UNSETTLED_TOKENS, 1)
        end = whole.prompt[cut:]
        request = Request(whole.prompt[:cut], whole.max_new_tokens + len(end), whole.seed, end)
        before, self._latest, self._decoding = self._latest, request, decoding
        fits = cut <= self._room and request.max_new_tokens <= before.max_new_tokens
        try:
            if fits and request.prompt[: len(before.prompt)] == before.prompt:
                self._waiting = {0: request}
                return iter([next(self._call)])
            with suppress(CacheTooSmall):
                return self._start(request, 2 * cut + _LEAST_ROOM)
            return self._start(request, cut)
        except BaseException:  # Ctrl-C ends a reply, and the call with it.
            self.close()
            raise

    def _start(self, request: Request, room: int) -> Iterator[dict[int, Reply]]:
        self.close()
        watch = self._watch if self._decoding.watch else None
        decoding = replace(self._decoding, watch=watch, follow_ups=self._follow_ups, longest_prompt=room)
        self._call, self._room = self._generator([request], decoding), room
        return iter([next(self._call)])

    def _watch(self, tokens: list[int]) -> None:
        self._decoding.watch(tokens)  # type: ignore[misc]

    def _follow_ups(self, is_idle: bool) -> dict[int, Request]:
        waiting, self._waiting = self._waiting, {}
        return waiting or self._decoding.follow_ups(is_idle)

    def close(self) -> None:
        if self._call is not None:
            self._call.close()
        self._call, self._room, self._waiting = None, 0, {}
