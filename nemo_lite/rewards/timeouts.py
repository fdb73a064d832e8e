"""End a call that takes too long: on the main thread, or on the event loop of the async functions."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_SIGNAL = signal.SIGVTALRM  # SIGALRM is left to the functions, many of which set alarms of their own.
_SECONDS_BETWEEN_TRIES = 1  # A bare `except` may swallow the first interruption.


class TimedOut(BaseException):
    """It is no `Exception`, so that it passes a function's own handlers."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted. On another one, the block fails once it has ended."""
    deadline = time.monotonic() + seconds
    if threading.current_thread() is threading.main_thread():
        with _interrupted_after(seconds, deadline):
            yield
    else:
        yield
    if time.monotonic() > deadline:
        raise TimedOut


@contextmanager
def _interrupted_after(seconds: float, deadline: float) -> Iterator[None]:
    has_ended, main = threading.Event(), threading.get_ident()

    def interrupt(*_: Any) -> None:
        if time.monotonic() >= deadline and not has_ended.is_set():
            raise TimedOut

    def watch() -> None:
        while not has_ended.wait(max(deadline - time.monotonic(), 0) or _SECONDS_BETWEEN_TRIES):
            signal.pthread_kill(main, _SIGNAL)

    before, watcher = signal.signal(_SIGNAL, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    # A regular expression that runs away holds the GIL, so that only the kernel's timer can still fire.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _SECONDS_BETWEEN_TRIES)
    try:
        yield
    finally:
        has_ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(_SIGNAL, before or signal.SIG_DFL)


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """It lives as long as the process, because an HTTP client stays bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def outcome_of(call: Awaitable[Any], seconds: float) -> Any:
    """The call's result, or what it raised. A `SystemExit` that escaped would stop the loop."""
    try:
        async with asyncio.timeout(seconds) as limit:
            return await call
    except BaseException as error:
        return TimedOut() if limit.expired() else error
