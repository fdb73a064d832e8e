"""The model that the user gets is the best one, and all that is said of it describes that model."""

import json
import shutil

import pytest
import torch
import transformers

from nemo_lite import NemoLiteError, cli
from nemo_lite.callbacks.checkpoints import Checkpoints
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.tensors import stored_weights
from nemo_lite.run.export import export_run
from tests.models import metric_lines
from tests.run.runs import options, train, unbroken, weights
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


def test_a_callback_that_looks_the_wrong_way_draws_a_warning(tmp_path, capsys):
    overrides = [
        "callbacks=early_stopping",
        "callbacks.early_stopping.monitor=val_accuracy",
        "trainer.max_steps=1",
    ]
    train(tmp_path, options("dpo")[1].replace("data.train", "data.val"), *overrides, task="dpo")
    assert "Set callbacks.early_stopping.mode=max" in capsys.readouterr().err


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
