import sys
from unittest import mock

import pytest

from nemo_lite.cli import main
from nemo_lite.commands import supervisor, sweep


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, in an empty folder, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Drawing a run's plot is slow, so only the tests that look at one draw it.
    monkeypatch.setattr(supervisor, "save_plot", lambda path, _: path.write_bytes(b""))
    monkeypatch.setattr(sweep, "gc", mock.Mock())  # A collection after each job takes longer than the job.

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run
