"""A config or a checkpoint that was stored before a key existed reads as that key's old meaning."""

import json
import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from pydantic.fields import FieldInfo

from nemo_lite.cli import main
from nemo_lite.config.migrate import old_meaning
from nemo_lite.config.schema import OptimSettings, Settings, config_keys
from tests.models import metric_lines

FORMAT_1 = Path(__file__).parents[1] / "checkpoint/format_1"
RERUN = ["train", "--config-path", "run", "trainer.devices=1"]


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))


@pytest.fixture
def added_key():
    """Adds optim.momentum_kind to the schema, as a later version might."""

    def rebuild():
        for model in (OptimSettings, Settings):
            model.model_rebuild(force=True)

    OptimSettings.model_fields["momentum_kind"] = FieldInfo.from_annotated_attribute(str, "plain")
    rebuild()
    yield
    del OptimSettings.model_fields["momentum_kind"]
    rebuild()


def test_every_key_since_the_release_has_an_old_meaning():
    released = (Path(__file__).parents[1] / "released_api.txt").read_text()
    added = {key: field for key, field in config_keys().items() if f"key {key} exists" not in released}
    assert added and not [key for key, field in added.items() if field.is_required()]
    assert (old_meaning("parallel.ep"), old_meaning("optim.lr"), old_meaning("no.key")) == (1, None, None)


def test_a_saved_config_takes_a_newer_key_with_no_plus(stored_run, added_key, capfd):
    assert main([*RERUN, "parallel.ep=2", "optim.momentum_kind=nesterov", "--cfg", "job"]) == 0
    config = OmegaConf.create(capfd.readouterr().out)
    assert (config.parallel.ep, config.parallel.expert_tp, config.optim.momentum_kind) == (2, 1, "nesterov")
    assert config.peft == {"name": "none"}


def test_a_stored_run_resumes_unless_the_newer_key_changes_its_maths(stored_run, added_key, capfd):
    assert main([*RERUN, "optim.momentum_kind=nesterov"]) == 1
    assert "optim.momentum_kind (plain before, nesterov now)" in capfd.readouterr().err
    assert main(RERUN) == 0
    expected = json.loads(Path("expected.json").read_text())["losses"]
    assert [line["loss"] for line in metric_lines(Path("run"))] == pytest.approx(expected, rel=1e-5)
