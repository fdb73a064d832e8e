"""The end of a run: the last step is saved whatever the export does, and a ruined model is not exported."""

import json
import math
import shutil

import lightning
import pytest
import torch

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint import io
from nemo_lite.checkpoint.tensors import stored_weights
from nemo_lite.commands.results.export import export_run
from nemo_lite.training import module, state
from tests.run.runs import At, assert_same_run, saved_steps, train, unbroken, validated, weights


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("kept", [2, 0])
def test_any_failure_of_the_export_leaves_the_last_step_saved(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(module, "write_export", failing(torch.OutOfMemoryError("12 GiB")))
    with pytest.raises(NemoLiteError, match=r"OutOfMemoryError: 12 GiB.*The last step is saved"):
        train(tmp_path, "trainer.max_steps=2", f"checkpoint.keep_last={kept}")
    assert saved_steps(tmp_path) == [2]
    monkeypatch.undo()
    again = train(tmp_path, "trainer.max_steps=2", f"checkpoint.keep_last={kept}", "resume=auto")
    assert weights(again.hf_dir)


def test_every_rank_saves_when_the_export_fails_on_the_first(tmp_path):
    def break_export(_module):
        module.write_export = failing(torch.OutOfMemoryError("12 GiB"))

    layout = "trainer.devices=2", "parallel.tp=2", "trainer.max_steps=1", "checkpoint.keep_last=0"
    with pytest.raises(NemoLiteError, match=r"OutOfMemoryError.*12 GiB.*The last step is saved"):
        train(tmp_path, *layout, callbacks=[At(1, break_export)])
    assert saved_steps(tmp_path) == [1]


def test_a_failure_of_the_last_save_leaves_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "write_index", failing(OSError("No space left")))
    with pytest.raises(NemoLiteError, match=r"Could not write the checkpoint.*The model is in"):
        train(tmp_path)
    monkeypatch.undo()
    assert_same_run(tmp_path, unbroken())


def test_no_rank_but_the_first_holds_a_whole_tensor_for_the_export(tmp_path):
    def watch(_module):
        gather, state._SLAB_VALUES = state.gather_weights, 200

        def watched(engine):
            for name, tensor in gather(engine):
                assert engine.groups.world.rank() == 0 or tensor.numel() <= 200
                yield name, tensor

        state.gather_weights = watched

    layout = "trainer.devices=2", "parallel.tp=2", "trainer.max_steps=1"
    hf = train(tmp_path, *layout, callbacks=[At(1, watch, rank) for rank in range(2)]).hf_dir
    masters = dict(stored_weights(tmp_path / "checkpoints/step-000001"))
    torch.testing.assert_close(weights(hf), masters, rtol=0, atol=0)


class Ruin(lightning.Callback):
    """After step 2 a weight is so large that the logits overflow, or is no number at all."""

    def __init__(self, value):
        self.value = value

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 2:
            module.model.decoder.final_layernorm.weight.data.fill_(self.value)


@pytest.mark.parametrize(("value", "validates"), [(math.nan, False), (3e38, False), (3e38, True)])
def test_a_last_step_that_diverges_is_never_exported(tmp_path, value, validates):
    overrides = ["trainer.max_steps=2", "checkpoint.every_n_steps=1", "checkpoint.keep_last=1", "resume=auto"]
    overrides += [validated()] if validates else []
    for callbacks in ([Ruin(value)], []):
        with pytest.raises(NemoLiteError, match="The model of step 2 has diverged"):
            train(tmp_path, *overrides, callbacks=callbacks)
    with pytest.raises(NemoLiteError, match="The model of step 2 has diverged"):
        export_run(tmp_path, tmp_path / "hf", tmp_path)
    assert saved_steps(tmp_path) == [1, 2] and not (tmp_path / "hf").exists()


def test_the_best_step_is_exported_though_the_last_has_diverged(tmp_path):
    overrides = validated(), "trainer.val_check_interval=1", "checkpoint.monitor=val_loss"
    result = train(tmp_path, *overrides, "trainer.max_steps=2", callbacks=[Ruin(math.nan)])
    best = dict(stored_weights(tmp_path / "checkpoints/step-000001"))
    torch.testing.assert_close(weights(result.hf_dir), best, rtol=0, atol=0)


def test_an_earlier_releases_divergence_is_known_by_its_validation(tmp_path):
    run = shutil.copytree(unbroken(), tmp_path / "run")
    (run / "metrics.jsonl").write_text(json.dumps({"step": 9, "val_loss": math.inf}))
    with pytest.raises(NemoLiteError, match="its val_loss is inf"):
        export_run(run, tmp_path / "hf", tmp_path)
