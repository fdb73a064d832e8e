"""Times the custom all-reduce beside the native one, by message size."""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from rich.table import Table
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_lite.launch.placement import schedule_for_gloo
from nemo_lite.parallel.all_reduce import PeerAllReduce, RoutedGroup
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Inputs are restored between rounds. Four sums in place over 8 ranks stay finite in fp16.
CALLS_PER_ROUND = 4
WARM_UP_ROUNDS = 2


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench all-reduce", description=__doc__)
    parser.add_argument("--ranks", type=int, choices=range(2, 9), default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument(
        "--kib", type=int, nargs="+", default=[4, 16, 64, 256, 1024, 4096], help="message sizes in KiB"
    )
    parser.add_argument("--rounds", type=int, default=50, help=f"timed rounds of {CALLS_PER_ROUND} calls")
    options = parser.parse_args(argv)
    if min(options.rounds, *options.kib) < 1:
        parser.error("--kib and --rounds must be positive")
    if options.device == "cuda" and torch.cuda.device_count() < options.ranks:
        raise NemoLiteError(
            f"Timing {options.ranks} ranks needs {options.ranks} GPUs, and this machine has "
            f"{torch.cuda.device_count()}. Ranks that share a GPU say nothing about speed."
        )
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _run_rank,
            args=(options, f"file://{folder}/store"),
            nprocs=options.ranks,
            start_method="fork" if options.device == "cpu" else "spawn",
        )


def compare(group: RoutedGroup, message: Tensor, rounds: int) -> tuple[str, float, float]:
    """The custom route, and the median seconds of a native and of a custom call."""
    group.counts.clear()
    # The two take turns, so that a change in the machine's load meets both.
    times = [
        (_time_round(group.group, message), _time_round(group, message))
        for _ in range(WARM_UP_ROUNDS + rounds)
    ]
    group.plugin.check()
    # A call takes as long as its slowest rank.
    slowest = torch.tensor(times[WARM_UP_ROUNDS:], device=message.device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group.group)
    native, custom = map(statistics.median, slowest.T.tolist())
    return ", ".join(group.counts), native, custom


def _time_round(group: ProcessGroup, message: Tensor) -> float:
    def now() -> float:
        if message.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    tensor = message.clone()
    dist.all_reduce(message.clone(), group=group)  # lines the ranks up
    start = now()
    for _ in range(CALLS_PER_ROUND):
        dist.all_reduce(tensor, group=group)
    return (now() - start) / CALLS_PER_ROUND


def _run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    device, backend = torch.device("cpu"), "gloo"
    if options.device == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    else:
        schedule_for_gloo()  # as training ranks do
    os.environ["RANK"] = str(rank)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=options.ranks)
    group, plugin = dist.new_group(), PeerAllReduce()
    assert isinstance(group, ProcessGroup)
    plugin.setup(group, device)
    routed = RoutedGroup(group, plugin)

    dtype = DTYPES[options.dtype]
    table = Table("KiB", "route", f"{backend} (us)", "custom (us)", "speed-up", box=None)
    for kib in options.kib:
        message = torch.randn(kib * 1024 // dtype.itemsize, dtype=dtype, device=device)
        route, native, custom = compare(routed, message, options.rounds)
        table.add_row(
            str(kib), route, f"{native * 1e6:.1f}", f"{custom * 1e6:.1f}", f"{native / custom:.1f}x"
        )
    console.info(
        f"{options.ranks} ranks, {options.device}, {options.dtype}; "
        f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}"
    )
    if rank == 0:
        console.out.print(table)
    plugin.teardown()
    dist.destroy_process_group()
