"""Join the default process group, and reword gloo's errors when another rank is lost."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.placement import Placement
from nemo_lite.support.errors import NemoLiteError

_TIMED_OUT = re.compile(r"Timed out waiting|Timed out after|wait timeout after|socket has timed out")
_HUNG_UP = re.compile(r"Connection (closed|reset) by peer|timeout caused pair closure|gloo.*Broken pipe")
_NO_ROUTE = re.compile(r"connectFullMesh|Unable to find (address|interface) for")


class PeerLost(NemoLiteError):
    """A rank stopped because of another one, whose failure is the real cause."""


@contextmanager
def joined(
    hardware: Hardware, timeout: timedelta, store: Any = None, place: Placement | None = None
) -> Iterator[None]:
    """Join the default process group for this block, unless the caller has joined one already."""
    if dist.is_initialized():
        yield
        return
    place = place or hardware.launched or Placement()
    if place.world_size == 1:
        with _plain_peer_errors(place.rank, timeout):
            _join(hardware, timeout, dist.HashStore(), place)
        try:
            yield
        finally:
            dist.destroy_process_group()
        return
    with _plain_peer_errors(place.rank, timeout):
        _join(hardware, timeout, store, place)
        yield
    dist.destroy_process_group()  # After an error this is skipped, as it could wait for a peer that is stuck.


def _join(hardware: Hardware, timeout: timedelta, store: Any, place: Placement) -> None:
    if hardware.shares_gpus:  # NCCL refuses two ranks on a GPU, unless they seem to be on two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{place.rank}", NCCL_IB_DISABLE="1")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"  # The custom all-reduce needs this.
        if place.nodes == 1:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if store is None:
        _set_master_address()
    if place.nodes > 1:
        # Nodes that compile into one folder of a shared home get "Stale file handle".
        cache = Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton", "cache", socket.gethostname())
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache))
    device = hardware.devices[place.local_rank]
    init_default_group(device, timeout=timeout, store=store, rank=place.rank, world_size=place.world_size)


def init_default_group(device: torch.device, **where: Any) -> None:
    """`where` goes to `init_process_group`."""
    if device.type != "cuda":
        return dist.init_process_group("gloo", **where)
    torch.cuda.set_device(device)
    # torch 2.15 replaced its NCCL back end. The earlier one is what our GPU tests run. It also connects a
    # group only when that is used, so idle groups take no GPU memory, and the tokenizer's workers are forked
    # before NCCL is up.
    if os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0") != "0":
        where["device_id"] = device  # The new one ignores `set_device`, and would go by the rank's number.
    dist.init_process_group("cpu:gloo,cuda:nccl", **where)


def _set_master_address() -> None:
    env = os.environ
    if nodes := env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST"):
        # Making an instance would refuse a job that was started with --ntasks.
        from lightning.fabric.plugins.environments import SLURMEnvironment

        env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
        env.setdefault("MASTER_PORT", str(15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
    if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
        raise NemoLiteError(
            "The environment makes this process one rank of several, but MASTER_ADDR and MASTER_PORT do not "
            "say where they meet. Set both, or unset RANK and WORLD_SIZE."
        )


@contextmanager
def _plain_peer_errors(rank: int, timeout: timedelta) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _NO_ROUTE.search(str(error)):
            raise NemoLiteError(
                f"Rank {rank} could not connect to the other ranks over gloo. Set GLOO_SOCKET_IFNAME to the "
                "network interface that joins the nodes; `ip addr` lists them. "
                f"gloo says: {str(error).splitlines()[0]}"
            ) from None
        if _TIMED_OUT.search(str(error)):
            raise PeerLost(
                f"Rank {rank} waited {timeout.total_seconds() / 60:g} minutes for another rank, which is "
                "hung or gone, so the run stops. If that rank is only slow, raise parallel.timeout_minutes."
            ) from None
        if _HUNG_UP.search(str(error)):
            raise PeerLost(
                f"Rank {rank} lost its connection to another rank, which failed or waited longer than "
                "parallel.timeout_minutes, so the run stops."
            ) from None
        raise
