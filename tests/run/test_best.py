"""The model that the user gets is the best one, and all that is said of it describes that model."""

import json
import shutil

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from nemo_lite import NemoLiteError, cli
from nemo_lite.checkpoint.direction import best_direction
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.tensors import stored_weights
from nemo_lite.commands.results.export import export_run
from nemo_lite.config.task_specs import TASKS
from nemo_lite.training.callbacks.checkpoints import Checkpoints
from tests.models import metric_lines
from tests.run.runs import contents, options, train, unbroken, validated, weights
from tests.run.test_saving import Peak, monitored
from tests.settings import settings_for

PEAK = f"+callbacks.peak._target_={Peak.__module__}.Peak"


def test_the_direction_comes_from_the_tasks_spec(tmp_path, monkeypatch):
    val = options("dpo")[1].replace("data.train", "data.val")
    train(tmp_path, val, "checkpoint.monitor=val_nll_chosen", task="dpo")
    values = {line["step"]: line["val_nll_chosen"] for line in metric_lines(tmp_path, "val_loss")[1:]}
    assert RunFolder(tmp_path).record().ending.exported_step == min(values, key=values.get)
    assert len(set(values.values())) == 3
    of_first_release = {"callbacks": {"Checkpoints": {"best_step": 3, "best_value": -5.0}}}
    monkeypatch.setattr(StoredCheckpoint, "lightning_state", lambda _: of_first_release)
    with pytest.raises(NemoLiteError, match="took the worst val_nll_chosen for the best"):
        export_run(tmp_path, tmp_path / "best", tmp_path / "cache", best=True)


@pytest.mark.parametrize(("monitor", "kept"), [("val_nll_chosen", None), ("val_loss", 3)])
def test_a_best_step_that_the_first_release_chose_the_wrong_way_is_dropped(tmp_path, monitor, kept, capsys):
    settings = settings_for("task=dpo", f"checkpoint.monitor={monitor}")
    checkpoints = Checkpoints(settings.checkpoint, settings.task.spec, RunFolder(tmp_path), None, None)
    checkpoints.load_state_dict({"best_step": 3, "best_value": -5.0})
    assert checkpoints.best_step == kept
    assert ("took the worst" in capsys.readouterr().err) == (kept is None)


def test_a_sweep_and_the_closing_lines_describe_the_exported_step(tmp_path, capsys):
    overrides = [*options(), *monitored(), PEAK, "trainer.accelerator=cpu", "trainer.max_steps=4"]
    assert cli.main(["train", "-m", *overrides, "logger=none", "seed=1", f"output_dir={tmp_path}"]) == 0
    (folder,) = tmp_path.glob("*/metrics.jsonl")
    losses = [f"val_loss {line['val_loss']:.4g}" for line in metric_lines(folder.parent, "val_loss")]
    out = capsys.readouterr().out
    closing = out[out.index("Done after 4 steps. The model is that of step 2: ") :]
    assert closing.count(losses[2]) == 2 and losses[4] not in closing and "2 of 4" in closing
    assert "test_loss" in closing and f"nemo-lite chat {folder.parent}" in closing
    assert "val_peak is not one of the task's metrics. Going by its name, the highest" in out
    count = sum(tensor.numel() for tensor in weights(folder.parent / "hf").values())
    assert f"with {count:,} trained parameters" in out


@pytest.mark.parametrize(
    ("overrides", "callbacks", "advice"),
    [
        (
            ["callbacks=early_stopping", "callbacks.early_stopping.monitor=val_token_accuracy"],
            [],
            "callbacks.early_stopping.mode=max",
        ),
        ([], [EarlyStopping("val_token_accuracy")], "EarlyStopping.mode=max"),
        ([], [ModelCheckpoint(monitor="val_loss", mode="max")], "ModelCheckpoint.mode=min"),
        (["checkpoint.monitor=val_loss", "checkpoint.mode=max"], [], "checkpoint.mode=min"),
    ],
)
def test_a_mode_that_would_keep_the_worst_is_refused(tmp_path, overrides, callbacks, advice):
    with pytest.raises(NemoLiteError, match=f"would take the worst .* Set {advice}"):
        train(tmp_path, validated(), *overrides, callbacks=callbacks)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_callbacks_error_rate_is_best_when_lowest():
    names = "val_wer", "val_error_rate", "val_my_loss/first", "val_bleu"
    assert [best_direction(name, "auto", TASKS["sft"]) for name in names] == ["min", "min", "min", "max"]


class Logs(Peak):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % 2:
            module.log("odd", float(trainer.global_step))
        module.log("mean_step", float(trainer.global_step), on_step=False, on_epoch=True)

    def on_test_epoch_end(self, trainer, module):
        module.log("test_mine", 7.0)


def test_a_callbacks_metrics_are_written_and_the_result_has_the_exported_steps(tmp_path):
    result = train(tmp_path, *monitored(), "trainer.max_steps=4", callbacks=[Logs()])

    def logged(name):
        return [(line["step"], line[name]) for line in metric_lines(tmp_path, name)]

    assert logged("val_peak") == [(0, -2), (1, -1), (2, 0), (3, -1), (4, -2)]
    assert (logged("odd"), logged("mean_step")) == ([(1, 1), (3, 3)], [(3, 2), (4, 4)])
    (test,) = metric_lines(tmp_path, "test_mine")
    assert result.metrics == test | metric_lines(tmp_path)[1] | metric_lines(tmp_path, "val_loss")[2]
    assert (result.metrics["step"], result.metrics["test_mine"]) == (2, 7)


def test_a_damaged_best_checkpoint_never_lets_a_worse_model_replace_the_export(tmp_path):
    run = shutil.copytree(unbroken(*monitored(), PEAK, "trainer.max_steps=4"), tmp_path / "run")
    (run / "checkpoints/step-000002/lightning.pt").write_text("damaged")
    before = contents(run)
    with pytest.raises(NemoLiteError, match=r"step-000002.*a worse model could replace"):
        train(run, "resume=auto", *monitored(), PEAK, "trainer.max_steps=5")
    assert contents(run) == before
    shutil.rmtree(run / "hf")
    with pytest.raises(NemoLiteError, match="No checkpoint is known to have the best val_peak"):
        train(run, "resume=auto", *monitored(), PEAK, "trainer.max_steps=4")
    train(run, "resume=auto", *monitored(), PEAK, "trainer.max_steps=5")
    assert (run / "set_aside/step-000002/__0_0.distcp").exists()


def test_export_takes_the_best_or_says_that_the_newest_is_not(tmp_path, capsys):
    run = shutil.copytree(unbroken(*monitored(), PEAK, "trainer.max_steps=4"), tmp_path / "run")
    for step, best in ((4, False), (2, True)):
        assert export_run(run, tmp_path / str(step), tmp_path, best=best).manifest.step == step
        stored = dict(stored_weights(RunFolder(run).checkpoint(step)))
        torch.testing.assert_close(weights(tmp_path / str(step)), stored, rtol=0, atol=0)
        assert ("step 2 has the best val_peak" in capsys.readouterr().err) != best
    for path, message in [
        (RunFolder(run).checkpoint(4), "Name the run's folder"),
        (run / "hf", "is a model already"),
        (unbroken(), "it ran without checkpoint.monitor"),
    ]:
        with pytest.raises(NemoLiteError, match=message):
            export_run(path, tmp_path / "none", tmp_path, best=True)


@pytest.mark.parametrize(
    ("overrides", "dtype"), [([], "bfloat16"), (["peft=lora"], "float16"), (["precision=bf16"], "float32")]
)
def test_export_in_another_dtype_rounds_the_master_weights_once(tmp_path, overrides, dtype):
    run = unbroken("trainer.max_steps=1", *overrides)
    export_run(run, tmp_path / "hf", tmp_path, dtype=dtype)
    masters = (
        weights(run / "hf")
        if "peft=lora" in overrides
        else dict(stored_weights(RunFolder(run).checkpoint(1)))
    )
    expected = {name: tensor.to(getattr(torch, dtype)) for name, tensor in masters.items()}
    torch.testing.assert_close(weights(tmp_path / "hf"), expected, rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").dtype == getattr(torch, dtype)
    assert dtype in json.loads((tmp_path / "hf/config.json").read_text()).values()


@pytest.mark.parametrize(("task", "has_whole_modules"), [("sft", False), ("seq_cls", True)])
def test_the_closing_lines_say_whether_vllm_takes_the_adapter(tmp_path, task, has_whole_modules, capsys):
    known_token = 'model.new_tokens=["<|im_end|>"]'
    train(tmp_path, "peft=lora", known_token, "trainer.max_steps=1", task=task)
    assert ("vLLM refuses its adapter" in capsys.readouterr().out) == has_whole_modules
