"""Nodes that differ are refused, and no rank's own long work counts against the others' timeout."""

import importlib
import os
import signal
import time

from nemo_lite.commands.train import resume
from nemo_lite.training.prepared_run import PreparedRun
from tests.models import make_model, write_rows
from tests.run import runs
from tests.run.runs import ROWS, assert_same_run, preempt, saved_steps, unbroken
from tests.run.test_launchers import free_port, slurm

TIMEOUT_SECONDS = 3


def node(folder, prepare, overrides, environment):
    os.chdir(folder)
    prepare()
    return runs.command(overrides, environment, folder / "errors")


def two_nodes(tmp_path, overrides, of_each=((), ()), prepare=(dict, dict)):
    """Each node's exit status and error output. A node works in a folder of its own, and they share `run`."""
    port, tasks = {"MASTER_PORT": str(free_port())}, []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir(exist_ok=True)
        command = [*runs.options(), f"output_dir={tmp_path / 'run'}", *overrides, *of_each[rank]]
        tasks.append(runs.start_process(node, folder, prepare[rank], command, slurm(rank) | port))
    statuses = [runs.exit_status(task) for task in tasks]
    return statuses, [(tmp_path / str(rank) / "errors").read_text() for rank in range(2)]


def test_nodes_with_other_rows_weights_or_settings_are_refused(tmp_path):
    for rank, rows in enumerate([ROWS["sft"], ROWS["sft"][::-1]]):
        make_model(tmp_path / str(rank) / "model", seed=rank)
        write_rows(tmp_path / str(rank) / "rows.jsonl", rows)
    overrides = "model.path=model", "data.train=rows.jsonl", "data.test=rows.jsonl"
    statuses, errors = two_nodes(tmp_path, overrides, of_each=[[], ["trainer.max_steps=2"]])
    assert statuses == [1, 1] and errors[0] == errors[1] and not (tmp_path / "run").exists()
    for key in ("Rank 1 and rank 0 differ", "model.path", "data.train", "data.test", "trainer.max_steps"):
        assert key in errors[0]


def slow_down(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: (time.sleep(TIMEOUT_SECONDS + 1), function(*a, **k))[1])


def hash_and_export_slowly():
    slow_down(resume, "newest_checkpoint")
    slow_down(importlib.import_module("nemo_lite.training.module"), "write_export")


def tokenize_slowly():
    slow_down(PreparedRun, "report")


def test_long_work_of_one_rank_outlasts_the_timeout(tmp_path):
    preempt(tmp_path / "run", 8)
    overrides = "resume=auto", f"parallel.timeout_minutes={TIMEOUT_SECONDS / 60}"
    own_copy = write_rows(tmp_path / "copy.jsonl", ROWS["sft"])
    of_each = [[], [f"data.train={own_copy}", f"cache_dir={tmp_path / 'cache'}"]]
    outcome = two_nodes(tmp_path, overrides, of_each, (hash_and_export_slowly, tokenize_slowly))
    assert outcome == ([0, 0], ["", ""])
    assert_same_run(tmp_path / "run", unbroken(), 1e-5)


def die_in_the_export():
    module = importlib.import_module("nemo_lite.training.module")
    module.write_export = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)


def test_a_first_rank_that_dies_in_the_export_ends_the_others_and_loses_no_step(tmp_path):
    statuses, errors = two_nodes(tmp_path, ["trainer.max_steps=1"], prepare=(die_in_the_export, dict))
    assert statuses == [-signal.SIGKILL, 1] and "Rank 1 lost its connection" in errors[1]
    assert saved_steps(tmp_path / "run") == [1]
