"""The signals by which a scheduler asks a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nemo_lite.support.errors import Preempted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    """A signal handler. While `deferred`, it only notes the signal, so that the step can end and be saved."""

    def __init__(self) -> None:
        self.number, self.deferred = 0, False

    def __call__(self, number: int, _frame: Any) -> None:
        is_first, self.number = not self.number, number
        if is_first and not self.deferred:
            raise nothing_to_save(number)


def restore_handlers() -> None:
    """Triton's LLVM takes these signals over behind Python's back, the first time that it compiles."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, handler)


def nothing_to_save(number: int) -> Preempted:
    return Preempted(f"{signal.Signals(number).name} stopped the run, with nothing new to save.", number)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()  # Only it may set a handler.
    before = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)
