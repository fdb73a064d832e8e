"""What is in a checkpoint's files: others can read them, and reading them runs no code."""

import dataclasses
import datetime
import io
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint import manifest as manifest_module
from nemo_lite.checkpoint.index import read_index, write_index
from nemo_lite.checkpoint.invariants import check_same_invariants
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.to_hf import export_checkpoint
from nemo_lite.config import migrate, schema
from nemo_lite.config.parse import parse
from nemo_lite.data.prepare import prepare_data
from nemo_lite.hf.source import ModelSource
from tests.models import metric_lines
from tests.run import runs
from tests.run.runs import train, unbroken, weights

FORMAT_1, TOKENIZATION_2 = (Path(__file__).parent / name for name in ("format_1", "tokenization_2"))


def test_a_run_stored_in_format_1_resumes_and_exports(tmp_path, monkeypatch):
    """format_1/ is never written again: a release that cannot open it has broken its users' runs."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    export_checkpoint(Path("run/checkpoints/step-000002"), Path("exported"), tmp_path / "cache")
    sums = {name: value.double().sum().item() for name, value in weights(Path("exported")).items()}
    assert sums == pytest.approx(expected["sums_at_step_2"], abs=1e-9)
    assert resume() == 0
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


def resume(*overrides):
    return runs.cli.main(
        ["train", "--config-path", str(Path("run").resolve()), "--config-name", "config", *overrides]
    )


def chosen_loss(folder):
    """Of each chosen answer and its end token. Version 2 of the tokens also had the newline after that."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    losses = []
    for row in map(json.loads, Path("train.jsonl").read_text().splitlines()):
        question = [{"role": "user", "content": row["query"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(prompt + tokenizer.encode(row["chosen"] + "<|im_end|>", add_special_tokens=False))
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean().item()


def test_a_stored_run_whose_tokens_were_corrected_goes_on_with_the_right_ones(tmp_path, monkeypatch, capsys):
    """tokenization_2/ is a DPO run of release 0.1, with LoRA on experts. It is never written again either."""
    monkeypatch.chdir(shutil.copytree(TOKENIZATION_2, tmp_path / "copy"))
    export_checkpoint(Path("run/checkpoints/step-000002"), Path("exported"), tmp_path / "cache")
    sums = {name: value.double().sum().item() for name, value in weights(Path("exported")).items()}
    assert sums == pytest.approx(json.loads(Path("expected.json").read_text())["sums_at_step_2"], abs=1e-6)

    assert resume("trainer.max_steps=3") == 0
    assert "".join(capsys.readouterr()).count("corrects") == 1
    *_, earlier_best, step, validation = RunFolder(Path("run")).metric_lines()
    assert step["nll_chosen"] == pytest.approx(chosen_loss("exported"), rel=1e-5)
    # The best value so far is of other tokens, so it must not win.
    assert validation["val_reward_chosen"] < earlier_best["val_reward_chosen"]
    assert RunFolder(Path("run")).exported_step() == 3 and Path("run/adapter/adapter_config.json").exists()

    assert resume("trainer.max_steps=4") == 0 and metric_lines(Path("run"))[-1]["step"] == 4
    assert "corrects" not in "".join(capsys.readouterr())

    # A later correction is told from a changed file by what the new checkpoint stores.
    stored = StoredCheckpoint.open(Path("run/checkpoints/step-000004"))
    monkeypatch.setattr(manifest_module, "TOKENIZATION_VERSION", stored.manifest.tokenization_version + 1)
    now = stored.manifest.resume_invariants | {"data.train": "other tokens"}
    assert stored.check_resumable(now, prepared_data()) == ["data.train"]
    change_a_letter("train.jsonl")
    with pytest.raises(NemoLiteError, match="other training rows"):
        stored.check_resumable(now, prepared_data())


def prepared_data():
    settings = parse(OmegaConf.load("run/config.yaml"))
    return prepare_data(settings, ModelSource.open(settings.model), datetime.date.today())


def change_a_letter(name):
    Path(name).write_text(Path(name).read_text().replace("g", "j").replace("b", "p"))


@pytest.mark.parametrize(
    ("stored", "name"),
    [(FORMAT_1, "rows.jsonl"), (TOKENIZATION_2, "train.jsonl"), (TOKENIZATION_2, "val.jsonl")],
)
def test_a_changed_file_is_not_taken_for_a_correction(tmp_path, monkeypatch, capsys, stored, name):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    change_a_letter(name)
    assert resume() == 1
    assert re.search(r"other\s+(training|validation)\s+rows", capsys.readouterr().err)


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
