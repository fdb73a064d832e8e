"""A barrier between processes, made of POSIX semaphores in their shared memory.

Semaphores order memory on every architecture, which flags written from Python do not. A rank that
waits for one sleeps, so ranks may outnumber cores, and they keep no running count that could wrap.
"""

import ctypes
import fcntl
import time

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_lite.support.errors import NemoLiteError

SEMAPHORE_BYTES = 64  # Each gets a cache line.
BARRIER_BYTES = 8 * 8 * SEMAPHORE_BYTES
SPIN_SECONDS = 200e-6  # A peer that is this close arrives sooner than a sleeping rank wakes.
NAP_NANOSECONDS = 100_000_000

_libc = ctypes.CDLL(None, use_errno=True)


class Barrier:
    """Each rank builds one, and all must have done so before any waits."""

    def __init__(self, memory: Tensor, file: int, group: ProcessGroup, timeout_seconds: float) -> None:
        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(memory.data_ptr() + (receiver * group.size() + sender) * SEMAPHORE_BYTES)

        rank = group.rank()
        peers = [peer for peer in range(group.size()) if peer != rank]
        self._memory = memory  # This keeps the semaphores mapped.
        self._file = file
        self._timeout_seconds = timeout_seconds
        self._global_ranks = dist.get_process_group_ranks(group)
        self._outgoing = [semaphore(rank, peer) for peer in peers]
        self._incoming = {peer: semaphore(peer, rank) for peer in peers}
        self._failure: str | None = None
        for incoming in self._incoming.values():
            if _libc.sem_init(incoming, 1, 0):
                raise OSError(ctypes.get_errno(), "sem_init failed")
        # The system drops this lock when the process ends, which is how its peers find out.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def wait(self) -> None:
        for outgoing in self._outgoing:
            _libc.sem_post(outgoing)
        start = time.monotonic()
        for peer, incoming in self._incoming.items():
            while _libc.sem_trywait(incoming):
                if time.monotonic() - start > SPIN_SECONDS:
                    self._sleep_until_arrival(peer, deadline=start + self._timeout_seconds)
                    break

    def check(self) -> None:
        """After a failed wait the ranks are out of step for good."""
        if self._failure:
            raise NemoLiteError(self._failure)

    def _sleep_until_arrival(self, peer: int, deadline: float) -> None:
        problem = None
        # One more try follows a problem: the peer may have arrived just before it exited.
        while _libc.sem_timedwait(self._incoming[peer], _end_of_nap()):
            if problem:
                self._failure = f"The all-reduce waited for rank {self._global_ranks[peer]}, which {problem}."
                self.check()
            if self._has_left(peer):
                problem = "has exited"
            elif time.monotonic() > deadline:
                problem = f"did not arrive within {self._timeout_seconds:g} seconds"

    def _has_left(self, peer: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _end_of_nap() -> ctypes.Array[ctypes.c_long]:
    """As a `struct timespec`."""
    return (ctypes.c_long * 2)(*divmod(time.time_ns() + NAP_NANOSECONDS, 10**9))
