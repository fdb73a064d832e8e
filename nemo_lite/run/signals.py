"""The signals by which a scheduler asks a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)
