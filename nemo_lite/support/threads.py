"""What keeps a user's code and our threads out of each other's way."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

# A CUDA graph's capture fails if another thread synchronizes the device, as a reward function may.
NO_CAPTURE = threading.Lock()


class OwnThread:
    """One lasting thread, for an object that is bound to its own, such as an SQLite connection.

    A `ThreadPoolExecutor` would keep the process from ending while a call hangs.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def submit[T](self, call: Callable[[], T]) -> Future[T]:
        self._calls.put((call, future := Future[T]()))
        return future


def _serve(calls: SimpleQueue[Any]) -> None:
    for call, future in iter(calls.get, None):
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        del call, future  # They may refer to the owner, which would then never end this thread.
