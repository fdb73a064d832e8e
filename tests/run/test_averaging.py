"""Weight averaging, against torch's AveragedModel over the weights of a run without it."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.tensors import stored_weights
from nemo_lite.commands.results.export import export_run
from tests.models import metric_lines
from tests.run.runs import assert_same_run, preempt, train, unbroken, validated, weights

STEPS = "trainer.max_steps=7"
EVERY_STEP = "checkpoint.every_n_steps=1", "checkpoint.keep_last=7"
EMA = "+callbacks.ema={_target_:lightning.pytorch.callbacks.EMAWeightAveraging,decay:0.6}"


def stored(run, step):
    return dict(stored_weights(RunFolder(run).checkpoint(step)))


def torchs_average(run, steps, **options):
    models = [torch.nn.ParameterList(stored(run, step).values()) for step in steps]
    average = AveragedModel(models[0], **options)
    for model in models:
        average.update_parameters(model)
    return dict(zip(stored(run, 1), (each.data for each in average.module), strict=True))


def losses(run):
    return [line["loss"] for line in metric_lines(run)]


class EachEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.parametrize(
    ("callback", "steps", "options"),
    [
        (WeightAveraging, range(1, 8), {}),
        (
            lambda: WeightAveraging("cpu", multi_avg_fn=get_ema_multi_avg_fn(0.5)),
            range(1, 8),
            {"avg_fn": get_ema_avg_fn(0.5)},
        ),
        (
            lambda: EMAWeightAveraging(decay=0.6, update_every_n_steps=2, update_starting_at_step=2),
            [3, 5, 7],
            {"avg_fn": get_ema_avg_fn(0.6)},
        ),
        (EachEpoch, [3, 6, 7], {}),
    ],
)
def test_the_average_is_exported_and_training_is_unchanged_across_a_resume(
    tmp_path, callback, steps, options
):
    plain = unbroken(STEPS, *EVERY_STEP)
    preempt(tmp_path, 3, STEPS, validated(), callbacks=[callback()])
    train(tmp_path, "resume=auto", STEPS, validated(), callbacks=[callback()])
    assert losses(tmp_path) == losses(plain)
    torch.testing.assert_close(
        weights(tmp_path / "hf"), torchs_average(plain, steps, **options), rtol=0, atol=1e-7
    )


def test_the_average_is_what_is_validated_tested_and_in_a_checkpoint(tmp_path):
    test = validated().replace("data.val", "data.test")
    run = train(tmp_path / "run", STEPS, validated(), test, EMA, *EVERY_STEP)
    assert run.metrics["test_loss"] == pytest.approx(run.metrics["val_loss"], rel=1e-6)
    export_run(RunFolder(run.output_dir).checkpoint(3), tmp_path / "third", tmp_path)
    expected = torchs_average(unbroken(STEPS, *EVERY_STEP), [1, 2, 3], avg_fn=get_ema_avg_fn(0.6))
    torch.testing.assert_close(weights(tmp_path / "third"), expected, rtol=0, atol=1e-7)
    train(tmp_path / "scored", f"model.path={tmp_path / 'third'}", validated(), "trainer.max_steps=1")
    at_step_3, of_export = (
        metric_lines(run.output_dir, "val_loss")[1],
        metric_lines(tmp_path / "scored", "val_loss")[0],
    )
    assert at_step_3["val_loss"] == pytest.approx(of_export["val_loss"], rel=1e-6)


def test_it_resumes_in_other_layouts_and_at_the_last_step(tmp_path):
    overrides = STEPS, validated(), EMA
    preempt(tmp_path, 2, *overrides, "trainer.devices=2", "parallel.tp=2")
    preempt(tmp_path, 7, *overrides, "trainer.devices=2", "checkpoint.background=true")
    train(tmp_path, "resume=auto", *overrides)
    assert_same_run(tmp_path, unbroken(*overrides), 1e-5)


def test_in_bf16_and_under_tp_the_masters_are_averaged(tmp_path):
    overrides = "trainer.max_steps=3", "precision=bf16", "trainer.devices=2", "parallel.tp=2"
    plain = train(tmp_path / "plain", *overrides, *EVERY_STEP).output_dir
    run = train(tmp_path / "run", *overrides, validated(), "trainer.val_check_interval=1", EMA).output_dir
    assert losses(run) == losses(plain)
    expected = torchs_average(plain, [1, 2, 3], avg_fn=get_ema_avg_fn(0.6))
    torch.testing.assert_close(stored(run, 3), expected, rtol=0, atol=1e-7)
    rounded = {name: value.bfloat16() for name, value in stored(run, 3).items()}
    torch.testing.assert_close(weights(run / "hf"), rounded, rtol=0, atol=0)


def test_a_finished_run_goes_on_from_the_weights_that_it_trained(tmp_path, capsys):
    constant = "optim.schedule=constant"
    train(tmp_path, constant, "trainer.max_steps=2", EMA)
    train(tmp_path, "resume=auto", constant, "trainer.max_steps=4")
    assert "its average is dropped" in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken(constant, "trainer.max_steps=4"))


def test_an_average_that_never_starts_is_told(tmp_path, capsys):
    train(tmp_path, STEPS, callbacks=[EMAWeightAveraging(update_starting_at_step=100)])
    assert "EMAWeightAveraging never updated its average" in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken(STEPS, *EVERY_STEP))
