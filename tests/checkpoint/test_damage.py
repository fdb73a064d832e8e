"""Damage to any file of a checkpoint is found and named, and never trained on or exported."""

import random
import shutil
from pathlib import Path

import pytest
import torch

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint.index import read_index
from nemo_lite.checkpoint.manifest import StoredCheckpoint, is_whole
from nemo_lite.checkpoint.reading import Damaged, read_box
from nemo_lite.checkpoint.to_hf import export_checkpoint
from tests.run.runs import Steps, assert_same_run, preempt, saved_steps, train, unbroken

FORMAT_1 = Path(__file__).parent / "format_1/run/checkpoints/step-000002"
EVERY_SECOND = "checkpoint.every_n_steps=2"


def flip(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 0x10
    path.write_bytes(content)


def flip_a_weight(checkpoint):
    box = read_index(checkpoint)["weight/model.embed_tokens.weight"][0]
    flip(checkpoint / box.file, box.position + box.length // 2)


def test_a_flipped_bit_is_found_in_every_file(tmp_path):
    checkpoint = shutil.copytree(unbroken() / "checkpoints/step-000009", tmp_path / "checkpoint")
    paths, generator = sorted(path for path in checkpoint.rglob("*") if path.is_file()), random.Random(0)
    assert len(paths) >= 10
    for path in paths:
        for position in generator.sample(range(path.stat().st_size), 20):
            flip(path, position)
            with pytest.raises(Damaged, match=f"is damaged: .*{path.name} is not what was saved"):
                StoredCheckpoint.open(checkpoint).checked()
            flip(path, position)
    assert is_whole(checkpoint)
    manifest = checkpoint / "nemo_lite.json"  # One bit turns version 1 into 3, which is no newer format.
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 3'))
    assert not is_whole(checkpoint)


@pytest.mark.parametrize("source", [lambda: FORMAT_1, lambda: unbroken() / "checkpoints/step-000009"])
def test_a_damaged_weight_is_never_exported(tmp_path, source):
    checkpoint = shutil.copytree(source(), tmp_path / "checkpoint")
    flip_a_weight(checkpoint)
    with pytest.raises(Damaged, match=r"is damaged: the values of weight/model.embed_tokens.weight"):
        export_checkpoint(checkpoint, tmp_path / "hf", tmp_path / "cache")
    assert not (tmp_path / "hf").exists() and not is_whole(checkpoint)


@pytest.mark.parametrize("name", [".metadata", "lightning.pt", "__1_0.distcp", "export_files/tokenizer.json"])
def test_a_checkpoint_without_checksums_is_parsed_instead(tmp_path, name):
    checkpoint = shutil.copytree(FORMAT_1, tmp_path / "checkpoint")
    assert is_whole(checkpoint)
    content = (checkpoint / name).read_bytes()
    (checkpoint / name).write_bytes(content[:100] + bytes(1500) + content[1600:])
    with pytest.raises(Damaged, match="is damaged"):
        StoredCheckpoint.open(checkpoint).checked()


def test_the_stored_boxes_of_format_1_read_as_torch_reads_them(tmp_path):
    for box in (box for boxes in read_index(FORMAT_1).values() for box in boxes):
        content = (FORMAT_1 / box.file).read_bytes()[box.position : box.position + box.length]
        (tmp_path / "box.pt").write_bytes(content)
        assert torch.equal(read_box(box, FORMAT_1), torch.load(tmp_path / "box.pt"))


def test_auto_passes_over_it_and_then_keeps_whole_ones_in_its_place(tmp_path, capsys):
    preempt(tmp_path, 5, EVERY_SECOND)
    flip_a_weight(tmp_path / "checkpoints/step-000005")
    with pytest.raises(NemoLiteError, match="step-000005, which is damaged"):
        train(tmp_path / "new", f"resume={tmp_path / 'checkpoints/step-000005'}")
    steps = Steps()
    preempt(tmp_path, 6, EVERY_SECOND, callbacks=[steps])
    assert "step-000005, which is damaged" in capsys.readouterr().err
    assert list(steps.rows) == [5, 6] and saved_steps(tmp_path) == [4, 6]
    train(tmp_path, "resume=auto")
    assert_same_run(tmp_path, unbroken())
