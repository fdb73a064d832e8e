"""Run a function on every rank: here, in fresh processes, or in those that a launcher started."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing import connection, reduction
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from nemo_lite.backends.runtime import import_megatron
from nemo_lite.errors import NemoLiteError
from nemo_lite.parallel.placement import Placement
from nemo_lite.quiet import quiet_libraries
from nemo_lite.run.hardware import Hardware
from nemo_lite.run.signals import STOP_SIGNALS, handling


def run_on_ranks[T](work: Callable[[], T], hardware: Hardware, timeout: timedelta) -> T:
    """The first rank's result; under a launcher, this rank's. When one rank fails, all end."""
    if hardware.launched is None and hardware.layout.world_size > 1:
        return _supervise(work, hardware, timeout)
    with joined(hardware, timeout):
        return _work_quietly(work)


@contextmanager
def joined(
    hardware: Hardware, timeout: timedelta, store: Any = None, place: Placement | None = None
) -> Iterator[None]:
    """Be in a default process group, unless the caller is in one already."""
    if dist.is_initialized():
        yield
        return
    place = place or hardware.launched or Placement()
    if hardware.shares_gpus:  # NCCL refuses two ranks on a GPU, unless they seem to be on two hosts
        os.environ.update(NCCL_HOSTID=f"rank{place.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if place.world_size == 1:
        store = dist.HashStore()
    elif store is None and "SLURM_PROCID" in os.environ and "RANK" not in os.environ:
        from lightning.fabric.plugins.environments import SLURMEnvironment

        slurm = SLURMEnvironment(auto_requeue=False)
        os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
    backend = "gloo"
    if (device := hardware.devices[place.local_rank]).type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(
        backend, timeout=timeout, store=store, rank=place.rank, world_size=place.world_size
    )
    try:
        yield
    except BaseException:
        if place.world_size == 1:  # otherwise leaving could wait for a peer that is stuck in a collective
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _work_quietly[T](work: Callable[[], T]) -> T:
    import_megatron()
    with quiet_libraries():
        return work()


def _supervise[T](work: Callable[[], T], hardware: Hardware, timeout: timedelta) -> T:
    try:
        pickled = cloudpickle.dumps(work)
    except Exception as error:  # whatever a user's object raises
        raise NemoLiteError(
            f"A callback or loss cannot be sent to the ranks, as it does not pickle: {error}"
        ) from None
    context: Any = multiprocessing.get_context("spawn")
    if hardware.runtime.device_type == "cpu":  # one import serves all ranks and all jobs; CUDA forbids that
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["nemo_lite.run.preload"])
    count = hardware.layout.world_size
    ranks: dict[Any, Any] = {}

    def forward(number: int, _frame: Any) -> None:
        for process in ranks.values():
            if process.is_alive():
                os.kill(process.pid, number)

    with tempfile.TemporaryDirectory() as meeting_place, handling(STOP_SIGNALS, forward):
        try:
            for rank in range(count):
                ours, theirs = context.Pipe(duplex=False)
                inherited = dict(os.environ), _Stream(1), _Stream(2)
                where = hardware, Placement(rank, rank, count, count), f"{meeting_place}/store", timeout
                process = context.Process(
                    target=_rank_main, args=(pickled, theirs, *inherited, *where), name=str(rank)
                )
                with _without_main_script():
                    process.start()
                theirs.close()
                ranks[ours] = process
            return _first_ranks_result(ranks)
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()


def _first_ranks_result(ranks: dict[Any, Any]) -> Any:
    results: dict[str, Any] = {}
    while waiting := [pipe for pipe, process in ranks.items() if process.name not in results]:
        failures = []
        for pipe in connection.wait(waiting):
            process = ranks[pipe]
            try:
                results[process.name], failure = cloudpickle.loads(pipe.recv_bytes())  # type: ignore[union-attr]
            except EOFError:
                process.join()
                code = process.exitcode
                how = (
                    f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                )
                hint = " The system may have run out of memory." * (code == -signal.SIGKILL)
                failure = NemoLiteError(f"Rank {process.name} {how}, so all ranks were stopped.{hint}")
            if failure is not None:
                failures.append(failure)
        if failures:  # a lost connection only follows from a peer's failure
            raise min(failures, key=lambda failure: not isinstance(failure, NemoLiteError))
    for process in ranks.values():
        process.join(timeout=60)
    return results["0"]


def _rank_main(
    work: bytes, pipe: Any, environment: dict[str, str], stdout: Any, stderr: Any,
    hardware: Hardware, place: Placement, meeting_place: str, timeout: timedelta,
) -> None:  # fmt: skip
    # A forked rank has the surroundings of the first job, and the caller's may have changed since.
    os.environ.clear()
    os.environ.update(environment | place.as_env())
    os.dup2(stdout.detach(), 1)
    os.dup2(stderr.detach(), 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS") or max(cores // place.local_size, 1)))
    try:
        with joined(hardware, timeout, dist.FileStore(meeting_place, place.world_size), place):
            result = _work_quietly(lambda: cloudpickle.loads(work)())
            dist.barrier()
        outcome = (result if place.rank == 0 else None), None
    except (NemoLiteError, OSError) as error:
        outcome = None, error
    except BaseException:
        outcome = None, RuntimeError(f"Rank {place.rank} failed:\n{traceback.format_exc()}")
    sys.stdout.flush()
    pipe.send_bytes(cloudpickle.dumps(outcome))
    if outcome[1] is not None:
        signal.pause()  # with its connections open, no peer fails in turn and hides the cause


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
        return reduction.DupFd(self.descriptor).__reduce__()  # type: ignore[attr-defined]


@contextmanager
def _without_main_script() -> Iterator[None]:
    """multiprocessing would run the caller's script again in each rank. What it defines travels by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
