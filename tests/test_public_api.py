"""What was released may grow, but no part of it may go or change."""

import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

import nemo_lite
from tests.public_api import facts

ROOT = Path(__file__).parents[1]
RELEASED = set((ROOT / "tests/released_api.txt").read_text().splitlines())


def test_every_released_fact_still_holds():
    assert not sorted(RELEASED - facts())


def test_a_changed_signature_is_noticed_and_a_new_option_is_not(monkeypatch):
    before = RELEASED - facts()
    monkeypatch.setattr(nemo_lite, "load_config", lambda overrides=(), config_dir=None, new=1: None)
    assert RELEASED - facts() == before
    monkeypatch.setattr(nemo_lite, "load_config", lambda config_dir=None, overrides=(): None)
    assert "nemo_lite.load_config takes overrides at 0" in RELEASED - facts()


def test_the_result_and_the_signals_error_are_public():
    assert nemo_lite.train.__annotations__["return"] is nemo_lite.RunResult
    assert issubclass(nemo_lite.Preempted, nemo_lite.NemoLiteError)


def test_the_wheel_says_that_it_is_typed(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert {"nemo_lite/py.typed", "nemo_lite/conf/config.yaml", "nemo_lite/docs/other-trainers.md"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
