"""Ranks that torchrun or srun started, as two nodes on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nemo_lite import NemoLiteError
from nemo_lite.launch import hardware, placement
from nemo_lite.launch.placement import Placement
from tests.run import runs
from tests.run.runs import assert_same_run, train, unbroken
from tests.settings import settings_for

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_two_torchrun_nodes_train_together(tmp_path):
    torchrun = [Path(sys.executable).with_name("nemo-lite-torchrun"), "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    recipe = [ROOT / "recipes/train.py", *runs.options(), "trainer.accelerator=cpu", "logger=none"]
    recipe += ["trainer.num_nodes=2", "parallel.pp=2", f"output_dir={tmp_path}"]
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", *recipe], stdout=subprocess.PIPE, text=True)
        for node in range(2)
    ]
    try:
        said = [node.communicate(timeout=400)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert "The model is in" in said[0] and not said[1]
    assert_same_run(tmp_path, unbroken(), 1e-5)


def slurm(rank, tasks=2, nodes=2):
    values = {"PROCID": rank, "LOCALID": 0, "NODEID": rank, "NTASKS": tasks, "NNODES": nodes, "STEP_ID": 0}
    values |= {"JOB_ID": 7, "JOB_NAME": "sft", "NODELIST": "127.0.0.1"}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"ENVIRONMENT": "BATCH"}


def task_in(folder, *arguments):
    os.chdir(folder)
    return runs.command(*arguments)


def srun(folders, *overrides, container=dict):
    """Each task's exit status and error output. A task runs in its node's folder."""
    port, overrides = {"MASTER_PORT": str(free_port())}, [*runs.options(), "output_dir=run", *overrides]
    errors = [folder / f"errors-{rank}" for rank, folder in enumerate(folders)]
    tasks = [
        runs.start_process(task_in, folder, overrides, container(slurm(rank)) | port, errors[rank])
        for rank, folder in enumerate(folders)
    ]
    return [runs.exit_status(task) for task in tasks], [path.read_text() for path in errors]


class Preempt(runs.Signal):
    def __init__(self):
        super().__init__(signal.SIGUSR1, step=4, rank=1)


def test_a_slurm_job_is_preempted_and_requeued(tmp_path):
    command = ["resume=auto", f"+callbacks.preempt._target_={__name__}.Preempt"]
    statuses, errors = srun([tmp_path] * 2, *command)
    assert statuses == [138, 138] and "SIGUSR1 stopped the run after step 4" in errors[0]
    assert srun([tmp_path] * 2, *command, container=in_enroot) == ([0, 0], ["", ""])
    assert_same_run(tmp_path / "run", unbroken(), 1e-5)


class Die(runs.Signal):
    def __init__(self):
        super().__init__(signal.SIGKILL, step=2, rank=1)


def test_a_dead_task_ends_the_others_with_a_plain_message(tmp_path):
    statuses, errors = srun([tmp_path] * 2, f"+callbacks.die._target_={__name__}.Die")
    assert statuses == [1, -signal.SIGKILL]
    assert "Rank 0 lost its connection to another rank" in errors[0] and "Traceback" not in errors[0]


def test_nodes_without_a_shared_folder_stop_before_training(tmp_path):
    (tmp_path / "other").mkdir()
    statuses, errors = srun([tmp_path, tmp_path / "other"])
    assert statuses == [1, 1] and all("must be on a shared file system" in said for said in errors)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_batch_script_without_srun_starts_its_own_ranks(monkeypatch):
    for name, value in slurm(0, tasks=8, nodes=1).items():
        monkeypatch.setenv(name, value)
    assert Placement.from_launcher() == Placement(0, 0, 8, 8)
    monkeypatch.delenv("SLURM_STEP_ID")
    assert Placement.from_launcher() is None


def test_gloo_without_an_interface_names_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    with pytest.raises(NemoLiteError, match=r"Set GLOO_SOCKET_IFNAME to the network.*nosuch0"):
        train(tmp_path, "trainer.devices=2")


def in_enroot(task):
    """What enroot's 50-slurm-pytorch.sh adds."""
    copies = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_NTASKS", "LOCAL_RANK": "SLURM_LOCALID"}
    return task | {name: task[source] for name, source in copies.items()}


SECOND_NODE = slurm(9, tasks=16) | {"SLURM_LOCALID": "1"}
SALLOC = {"SLURM_JOB_NAME": "interactive", "SLURM_PTY_PORT": "4000", "ENVIRONMENT": ""}
FIRST_OF_8 = slurm(0, tasks=8, nodes=1)


@pytest.mark.parametrize(
    ("environment", "has_terminal", "expected"),
    [
        (in_enroot(SECOND_NODE), False, Placement(9, 1, 16, 8)),
        (in_enroot(slurm(0, tasks=1, nodes=1)), False, None),
        ({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}, False, None),
        # torchrun under srun
        (slurm(1) | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, False, Placement(5, 1, 8, 4)),
        # The shell of salloc, and srun's tasks from there, in the whole job and in a part of it
        (FIRST_OF_8 | SALLOC | {"SLURM_STEP_ID": "4294967290"}, True, None),
        (SECOND_NODE | SALLOC, False, Placement(9, 1, 16, 8)),
        (
            slurm(0, tasks=16) | SALLOC | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1"},
            False,
            Placement(0, 0, 4, 4),
        ),
        # srun --pty bash: after salloc, in a container, and as a job of its own
        (FIRST_OF_8 | SALLOC, True, None),
        (in_enroot(FIRST_OF_8 | SALLOC), True, None),
        (FIRST_OF_8 | SALLOC | {"SLURM_JOB_NAME": "bash"}, False, None),
        # srun --pty nemo-lite
        (FIRST_OF_8 | SALLOC | {"SLURM_TASK_PID": str(os.getpid())}, True, Placement(0, 0, 8, 8)),
        # srun bash script.sh
        (FIRST_OF_8 | {"SLURM_JOB_NAME": "bash"}, False, Placement(0, 0, 8, 8)),
    ],
)
def test_who_started_this_process(monkeypatch, environment, has_terminal, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(placement, "_has_terminal", lambda: has_terminal)
    assert Placement.from_launcher() == expected


@pytest.mark.parametrize("launched", [False, True])
@pytest.mark.parametrize(
    ("override", "capability", "before", "expected"),
    [
        ("parallel.tp=2", (9, 0), None, "1"),
        ("parallel.cp=2", (8, 0), None, "1"),
        ("parallel.tp=2", (10, 0), None, None),
        ("parallel.pp=2", (9, 0), None, None),
        ("parallel.tp=2", (9, 0), "8", "8"),
    ],
)
def test_tp_and_cp_get_one_cuda_connection(monkeypatch, launched, override, capability, before, expected):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    environment = ({name: before} if before else {}) | ({"RANK": "0", "WORLD_SIZE": "2"} if launched else {})
    settings = settings_for(override)
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(hardware, "device_type_for", lambda _: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (hardware.Hardware.resolve(settings).rank_environment | environment).get(name) == expected
    assert environment.get(name) == (expected if launched else before)


@pytest.mark.parametrize(
    ("environment", "override", "message"),
    [
        ({}, "trainer.num_nodes=2", "needs torchrun or srun"),
        (slurm(0), "trainer.devices=2", r"started 1 rank\(s\) on each of 2 node"),
        (slurm(0, tasks=3), "seed=0", "Every node needs the same number of ranks"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": ""}, "seed=0", "MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(tmp_path, monkeypatch, environment, override, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path / "run", override)
    assert not (tmp_path / "run").exists()
