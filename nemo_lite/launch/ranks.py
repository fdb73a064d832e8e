"""Run a function on every rank: here, in fresh processes, or in those that a launcher started."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing import connection, reduction
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from nemo_lite.backends.runtime import import_megatron
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.joining import PeerLost, joined
from nemo_lite.launch.placement import Placement, schedule_for_gloo
from nemo_lite.launch.signals import STOP_SIGNALS, handling, nothing_to_save
from nemo_lite.support.errors import NemoLiteError, Preempted
from nemo_lite.support.quiet import quiet_libraries
from nemo_lite.support.startup import few_full_collections

_GRACE_SECONDS = 2  # The other ranks get this long to report, as the first failure may not be the cause.
_HINTS = {
    signal.SIGKILL: " The system may have run out of memory.",
    signal.SIGABRT: " NCCL does this after waiting parallel.timeout_minutes for another rank.",
}


def run_on_ranks[T](work: Callable[[], T], hardware: Hardware, timeout: timedelta) -> T:
    """Return the first rank's result, or this rank's under a launcher. When one rank fails, all end."""
    if hardware.launched is None and hardware.layout.world_size > 1:
        return _supervise(work, hardware, timeout)
    with joined(hardware, timeout):
        return _work_quietly(work)


def _work_quietly[T](work: Callable[[], T]) -> T:
    with few_full_collections():
        import_megatron()
        with quiet_libraries():
            return work()


def _supervise[T](work: Callable[[], T], hardware: Hardware, timeout: timedelta) -> T:
    try:
        pickled = cloudpickle.dumps(work)
    except Exception as error:  # A user's object may raise anything.
        raise NemoLiteError(
            f"A callback or loss cannot be sent to the ranks, as it does not pickle: {error}"
        ) from None
    context: Any = multiprocessing.get_context("spawn")
    # A fork server imports the libraries once for all ranks and jobs. Where a GPU is visible, even a CPU run
    # touches CUDA, in Transformer Engine's import and Lightning's seeding, and a forked process may not.
    if not torch.cuda.is_available():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["nemo_lite.launch.preload"])
    count = hardware.layout.world_size
    ranks: dict[Any, Any] = {}  # Each rank's process, by the pipe that it reports on.
    signals: list[int] = []

    def forward(number: int, _frame: Any) -> None:
        signals.append(number)
        for process in ranks.values():
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    with tempfile.TemporaryDirectory() as rendezvous, handling(STOP_SIGNALS, forward):
        try:
            for rank in range(count):
                ours, theirs = context.Pipe(duplex=False)
                inherited = dict(os.environ), _Stream(1), _Stream(2)
                where = hardware, Placement(rank, rank, count, count), f"{rendezvous}/store", timeout
                process = context.Process(
                    target=_rank_main, args=(pickled, theirs, *inherited, *where), name=str(rank)
                )
                with _without_main_script(), _unless_signalled(signals):
                    process.start()
                    theirs.close()
                    ranks[ours] = process
            return _first_ranks_result(ranks, signals)
        finally:
            processes = [ranks.pop(pipe) for pipe in list(ranks)]
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
                process.close()  # This also ends a rank whose fork server a signal has ended.


@contextmanager
def _unless_signalled(signals: list[int]) -> Iterator[None]:
    """End the run if a signal comes while a rank starts, because that rank has missed it."""
    try:
        yield
    finally:
        if signals:
            raise nothing_to_save(signals[0]) from None


def _first_ranks_result(ranks: dict[Any, Any], signals: list[int]) -> Any:
    results: dict[str, Any] = {}
    failures: list[Exception] = []
    waiting, deadline = set(ranks), None
    while waiting and (ready := connection.wait(waiting, deadline and max(deadline - time.monotonic(), 0))):
        for pipe in ready:
            waiting.remove(pipe)
            results[ranks[pipe].name], failure = _outcome(pipe, ranks[pipe], signals)
            failures += [failure] if failure else []
        if not all(isinstance(failure, PeerLost | Preempted) for failure in failures):
            break
        if failures:
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
    if failures:
        cause = min(
            failures, key=lambda each: (isinstance(each, PeerLost), not isinstance(each, NemoLiteError))
        )
        if isinstance(cause, PeerLost) and waiting:
            silent = ", ".join(sorted((ranks[pipe].name for pipe in waiting), key=int))
            raise PeerLost(f"{cause} No word came from rank {silent}.")
        raise cause
    for process in ranks.values():
        process.join(timeout=60)
    return results["0"]


def _outcome(pipe: Any, process: Any, signals: list[int]) -> tuple[Any, Exception | None]:
    with suppress(EOFError):
        return cloudpickle.loads(pipe.recv_bytes())
    process.join()
    code = process.exitcode
    if -code in STOP_SIGNALS:  # A rank catches these signals as soon as it has something to save.
        return None, nothing_to_save(-code)
    if signals and code == 255:  # No status is known, as the signal has ended the fork server too.
        return None, nothing_to_save(signals[0])
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return None, NemoLiteError(
        f"Rank {process.name} {how}, so all ranks were stopped.{_HINTS.get(-code, '')}"
    )


def _rank_main(
    work: bytes, pipe: Any, environment: dict[str, str], stdout: Any, stderr: Any,
    hardware: Hardware, place: Placement, rendezvous: str, timeout: timedelta,
) -> None:  # fmt: skip
    # The fork server has the environment and streams of the first job, and the caller's may have changed.
    os.environ.clear()
    os.environ.update(environment | hardware.rank_environment | place.as_env())
    os.dup2(stdout.detach(), 1)
    os.dup2(stderr.detach(), 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor handles Ctrl-C.
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    if hardware.runtime.device_type == "cpu":
        schedule_for_gloo()
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS") or max(cores // place.local_size, 1)))
    outcome: tuple[Any, Exception | None]
    try:
        with joined(hardware, timeout, dist.FileStore(rendezvous, place.world_size), place):
            result = _work_quietly(lambda: cloudpickle.loads(work)())
            dist.all_reduce(torch.zeros(1))  # This is a barrier over gloo. NCCL's would build a communicator.
        outcome = (result if place.rank == 0 else None), None
    except (NemoLiteError, OSError) as error:
        outcome = None, error
    except BaseException:
        outcome = None, RuntimeError(f"Rank {place.rank} failed:\n{traceback.format_exc()}")
    sys.stdout.flush()
    pipe.send_bytes(cloudpickle.dumps(outcome))
    while outcome[1] is not None:
        signal.pause()  # While this rank's connections stay open, no peer fails in turn and hides the cause.


def _end_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os._exit(1)


class _Stream:
    """A file descriptor that a new process receives a copy of."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> Any:
        return reduction.DupFd(self.descriptor).__reduce__()


@contextmanager
def _without_main_script() -> Iterator[None]:
    """multiprocessing would run the caller's script again in each rank. What it defines travels by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
