"""What is in a checkpoint's files: others can read them, and reading them runs no code."""

import dataclasses
import io
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint.index import read_index, write_index
from nemo_lite.checkpoint.invariants import check_same_invariants
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.to_hf import export_checkpoint
from nemo_lite.config import migrate, schema
from tests.models import metric_lines
from tests.run import runs
from tests.run.runs import train, unbroken, weights

FORMAT_1 = Path(__file__).parent / "format_1"


def test_a_run_stored_in_format_1_resumes_and_exports(tmp_path, monkeypatch):
    """format_1/ is never written again: a release that cannot open it has broken its users' runs."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    export_checkpoint(Path("run/checkpoints/step-000002"), Path("exported"), tmp_path / "cache")
    sums = {name: value.double().sum().item() for name, value in weights(Path("exported")).items()}
    assert sums == pytest.approx(expected["sums_at_step_2"], abs=1e-9)
    assert (
        runs.cli.main(["train", "--config-path", str(Path("run").resolve()), "--config-name", "config"]) == 0
    )
    assert [line["loss"] for line in metric_lines(Path("run"))] == pytest.approx(expected["losses"], rel=1e-5)
    assert metric_lines(Path("run"))[:2] == metric_lines(FORMAT_1 / "run")


def test_a_key_that_a_stored_run_lacks_has_its_old_meaning(monkeypatch):
    class LaterOptim(schema.Section):
        flavour: str = "plain"

    keys = migrate.config_keys() | {"optim.flavour": LaterOptim.model_fields["flavour"]}
    monkeypatch.setattr(migrate, "config_keys", lambda: keys)
    checkpoint = StoredCheckpoint.open(FORMAT_1 / "run/checkpoints/step-000002")
    for stored in (checkpoint.manifest, RunFolder(FORMAT_1 / "run").record()):
        before = stored.resume_invariants
        check_same_invariants(before, before | {"optim.flavour": "plain"}, FORMAT_1)
        with pytest.raises(NemoLiteError, match=r"optim.flavour \(plain before, spicy now\)"):
            check_same_invariants(before, before | {"optim.flavour": "spicy"}, FORMAT_1)
        assert stored.model_dump(by_alias=True)["maths"] == before


def test_other_tokens_than_an_older_version_made_get_advice_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    for folder, is_older in [
        (Path("run/checkpoints/step-000002"), True),
        (unbroken() / "checkpoints/step-000009", False),
    ]:
        checkpoint = StoredCheckpoint.open(folder)
        with pytest.raises(NemoLiteError, match=r"data\.train") as refusal:
            checkpoint.check_resumable(checkpoint.manifest.resume_invariants | {"data.train": "other"})
        commands = re.findall("corrects the tokens.*`nemo-lite (.*)`", str(refusal.value))
        assert [runs.cli.main(command.split()) for command in commands] == ([0] if is_older else [])
    assert train(tmp_path / "new", "model.path=NEW_FOLDER", "trainer.max_steps=1").metrics["step"] == 1


def read_with_megatron(checkpoint, out):
    from megatron.core import dist_checkpointing

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.save(dist_checkpointing.load_plain_tensors(str(checkpoint)), out)


def test_megatron_reads_it(tmp_path):
    train(tmp_path, "trainer.max_steps=1", "trainer.devices=2")
    reader = runs.start_process(
        read_with_megatron, tmp_path / "checkpoints/step-000001", tmp_path / "read.pt"
    )
    assert runs.exit_status(reader) == 0
    read, exported = torch.load(tmp_path / "read.pt"), weights(tmp_path / "hf")
    assert set(read) == {
        f"{kind}/{name}" for name in exported for kind in ("weight", "exp_avg", "exp_avg_sq")
    }
    assert all(torch.equal(read[f"weight/{name}"], value) for name, value in exported.items())


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "lightning.pt"])
def test_loading_runs_no_code(tmp_path, name):
    checkpoint = shutil.copytree(unbroken() / "checkpoints/step-000009", tmp_path / "checkpoint")
    marker, archive = Marker(tmp_path / "marker"), io.BytesIO()
    torch.save(marker, archive)
    if name.endswith(".distcp"):
        chunks = [chunk for each in read_index(checkpoint).values() for chunk in each]
        write_index(checkpoint, [dataclasses.replace(c, position=0, length=archive.tell()) for c in chunks])
    (checkpoint / name).write_bytes(pickle.dumps(marker) if name == ".metadata" else archive.getvalue())
    manifest = json.loads((checkpoint / "nemo_lite.json").read_text())
    del manifest["checksum"], manifest["file_checksums"]  # They would stop it before any file is parsed.
    (checkpoint / "nemo_lite.json").write_text(json.dumps(manifest | {"file_sizes": {}}))

    message = "plain data|not those that were saved"
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path / "run", f"resume={checkpoint}")
    if name != "lightning.pt":
        with pytest.raises(NemoLiteError, match=message):
            export_checkpoint(checkpoint, tmp_path / "hf", tmp_path / "cache")
    assert not marker.path.exists() and not (tmp_path / "hf").exists()


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "lightning.pt"])
def test_a_file_of_zeros_gets_a_plain_message(tmp_path, name):
    checkpoint = shutil.copytree(unbroken() / "checkpoints/step-000009", tmp_path / "checkpoint")
    (checkpoint / name).write_bytes(bytes((checkpoint / name).stat().st_size))
    with pytest.raises(NemoLiteError, match="Could not read the checkpoint"):
        train(tmp_path / "run", f"resume={checkpoint}")
