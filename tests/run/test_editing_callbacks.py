"""Callbacks that freeze or edit the weights."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint.index import read_index
from nemo_lite.commands.results.export import export_run
from tests.models import metric_lines
from tests.run.runs import At, assert_same_run, preempt, train, unbroken, weights

NORM, KEYS = "model.norm.weight", "model.layers.1.self_attn.k_proj.weight"


class FreezeInSetup(lightning.Callback):
    """Freezes the embedding and the first layer, which is all that the first of two pipeline stages holds."""

    def setup(self, trainer, module, stage):
        for parameter, pieces in module.engine.pieces.items():
            if pieces[0].name.startswith(("model.embed_tokens", "model.layers.0.")):
                parameter.requires_grad_(False)


def unchanged(run, *overrides):
    initial = weights(unbroken("trainer.max_steps=1", "optim.lr=0", *overrides) / "hf")
    return {name for name, value in weights(run / "hf").items() if torch.equal(value, initial[name])}


def test_what_setup_freezes_stays_as_it_was_in_any_layout_and_has_no_moments(tmp_path):
    steps, callbacks = "trainer.max_steps=3", lambda: [FreezeInSetup(), WeightAveraging()]
    whole = train(tmp_path / "whole", steps, callbacks=callbacks()).output_dir
    frozen = {name for name in weights(whole / "hf") if "embed" in name or "layers.0." in name}
    assert unchanged(whole) == frozen and len(frozen) > 5
    index = read_index(whole / "checkpoints/step-000003")
    assert {name for name in weights(whole / "hf") if f"exp_avg/{name}" not in index} == frozen
    preempt(tmp_path / "run", 1, steps, "trainer.devices=2", "parallel.pp=2", callbacks=callbacks())
    train(tmp_path / "run", "resume=auto", steps, "trainer.devices=2", callbacks=callbacks())
    assert_same_run(tmp_path / "run", whole, 1e-5)


def test_it_cannot_be_undone(tmp_path):
    unfreeze = At(2, lambda module: module.model.requires_grad_())
    with pytest.raises(NemoLiteError, match="A callback unfroze a parameter"):
        train(tmp_path / "undone", callbacks=[FreezeInSetup(), unfreeze])


class Edit(lightning.Callback):
    def __init__(self, value):
        self.value = value

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 1:
            module.model.decoder.final_layernorm.weight.data.fill_(self.value)


@pytest.mark.parametrize(
    "overrides", [["trainer.max_steps=1"], ["trainer.max_steps=3", "trainer.devices=2", "parallel.tp=2"]]
)
def test_an_edit_in_bf16_lasts(tmp_path, overrides):
    hf = train(tmp_path, "precision=bf16", *overrides, callbacks=[Edit(3.0)]).hf_dir
    assert (weights(hf)[NORM].float() - 3).abs().max() < 0.02


def test_a_weight_beyond_float16_is_not_exported_as_infinite(tmp_path):
    train(tmp_path / "run", "trainer.max_steps=1", callbacks=[Edit(1e5)])
    with pytest.raises(NemoLiteError, match=f"{NORM} has values beyond float16's range"):
        export_run(tmp_path / "run", tmp_path / "hf", tmp_path, dtype="float16")


class DoubleTheLastKeys(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        for parameter, pieces in module.engine.pieces.items():
            for piece in pieces:
                if trainer.global_step == 1 and piece.name == KEYS:
                    piece.view(parameter).mul_(2)


@pytest.mark.parametrize(
    "overrides",
    [["peft=lora", "trainer.devices=2", "parallel.pp=2"], ["model.freeze=[*.k_proj.*]", "precision=bf16"]],
)
def test_an_edit_that_no_file_could_hold_is_refused(tmp_path, overrides):
    with pytest.raises(NemoLiteError, match="Frozen weights have been edited"):
        train(tmp_path, *overrides, callbacks=[DoubleTheLastKeys()])
    assert len(metric_lines(tmp_path)) == 1 and not (tmp_path / "hf").exists()


def test_an_edit_beside_frozen_weights_is_exported(tmp_path):
    overrides = "trainer.max_steps=1", "model.freeze=[*.q_proj.*]", "precision=bf16"
    edited = weights(train(tmp_path, *overrides, callbacks=[DoubleTheLastKeys()]).hf_dir)[KEYS]
    torch.testing.assert_close(edited, 2 * weights(unbroken(*overrides) / "hf")[KEYS], rtol=0, atol=0)
