import sys

import pytest

from nemo_lite.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, in an empty folder, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run
