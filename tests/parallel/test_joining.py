"""How a rank joins the others on GPUs, with torch's own calls faked, and how torchrun stops it."""

import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from nemo_lite.launch import joining, torchrun
from nemo_lite.launch.placement import Placement
from nemo_lite.parallel.all_reduce import PeerAllReduce, RoutedGroup


@pytest.fixture
def join(monkeypatch):
    """Gives the arguments of `init_process_group`, and the device that was made current."""
    monkeypatch.setattr(os, "environ", {"HOME": "/home/me"})
    monkeypatch.setattr(dist, "init_process_group", init := Mock())
    monkeypatch.setattr(torch.cuda, "set_device", set_device := Mock())

    def run(gpus, place):
        hardware = SimpleNamespace(devices=[torch.device("cuda", gpu) for gpu in gpus], shares_gpus=False)
        joining._join(hardware, timedelta(minutes=1), dist.HashStore(), place)
        return init.call_args.kwargs, set_device.call_args.args[0]

    return run


def test_the_tested_nccl_back_end_is_the_default(join):
    _, current = join([4, 5], Placement(1, 1, 2, 2))
    assert (os.environ["TORCH_DIST_USE_NCCL2"], current) == ("0", torch.device("cuda", 5))


@pytest.mark.parametrize(
    ("gpus", "place", "gpu"),
    [([3], Placement(), 3), ([4, 5], Placement(1, 1, 2, 2), 5), ([0, 1, 2, 3], Placement(4, 0, 8, 4), 0)],
)
def test_the_new_nccl_back_end_is_bound_to_the_ranks_own_gpu(join, gpus, place, gpu):
    os.environ["TORCH_DIST_USE_NCCL2"] = "1"
    arguments, current = join(gpus, place)
    assert arguments["device_id"] == current == torch.device("cuda", gpu)


def test_each_node_compiles_into_its_own_folder(join):
    join([0, 1], Placement(1, 1, 2, 2))
    assert "TRITON_CACHE_DIR" not in os.environ
    join([0], Placement(1, 0, 2, 1))
    assert os.environ["TRITON_CACHE_DIR"] == f"/home/me/.triton/cache/{socket.gethostname()}"


def test_the_routed_group_takes_a_back_end_whose_name_is_not_its_groups():
    """In torch 2.15 a group called nccl holds a back end called nccl2. torch's fake one stands in for it."""
    backend = torch._C._distributed_c10d.FakeProcessGroup._create_internal(1, 2)
    group = Mock(_device_types=[torch.device("cuda")], bound_device_id=None)
    group.name.return_value, group._get_backend.return_value = "nccl", backend
    group.rank.return_value, group.size.return_value = 1, 2
    routed = RoutedGroup(group, PeerAllReduce())
    assert routed._get_backend_name() == "nccl" and routed._get_backend(torch.device("cuda")).size() == 2
    assert (routed.rank(), routed.size(), routed._has_hooks()) == (1, 2, False)


RANK = """
import os, signal, sys, time
signal.signal(int(sys.argv[1]), lambda *_: (time.sleep(1), print("saved", flush=True), os._exit(0)))
print("training", flush=True)
time.sleep(60)
"""
# torchrun's own 30 seconds become none, so that the test need not outlast them.
LAUNCHER = f"""
from torch.distributed.elastic.multiprocessing import PContext
close = PContext.close
PContext.close = lambda ranks, death_sig=None, timeout=30: close(ranks, death_sig, timeout - 30)
from {torchrun.__name__} import main
main()
"""


def test_torchrun_waits_for_the_save(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    command = [sys.executable, "-c", LAUNCHER, "--standalone", "--local-addr=127.0.0.1"]
    command += [tmp_path / "rank.py", str(int(signal.SIGUSR1))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as launcher:
        assert launcher.stdout.readline() == "training\n"
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.stdout.read() == "saved\n"
