"""Every callback that Lightning ships takes effect, in bf16 and under TP too, or is refused by name."""

import csv
import time
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
from lightning.pytorch import callbacks as shipped

from nemo_lite import NemoLiteError
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.training import shipped_callbacks
from tests.run.runs import At, assert_same_run, preempt, train, unbroken, validated

SHARDED = "precision=bf16", "trainer.devices=2", "parallel.tp=2"
REFUSED = {
    "BackboneFinetuning": (),
    "BaseFinetuning": (),
    "BatchSizeFinder": (),
    "GradientAccumulationScheduler": ({1: 2},),
    "LearningRateFinder": (),
    "ModelPruning": ("l1_unstructured",),
    "StochasticWeightAveraging": (1e-3,),
}


def test_the_manual_names_every_one():
    manual = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    assert [name for name in shipped.__all__ if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", REFUSED)
def test_one_that_cannot_work_is_refused_by_name(tmp_path, name):
    with pytest.raises(NemoLiteError, match=f"The callback {name} cannot work here"):
        train(tmp_path, callbacks=[getattr(shipped, name)(*REFUSED[name])])
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("name", ["LearningRateMonitor", "DeviceStatsMonitor"])
def test_a_monitor_without_a_logger_gets_a_plain_message(tmp_path, name):
    with pytest.raises(NemoLiteError, match=name):
        train(tmp_path, callbacks=[getattr(shipped, name)()])


def test_one_that_would_do_nothing_here_is_refused(tmp_path):
    for idle in (shipped.BasePredictionWriter(), shipped.GradientAccumulationScheduler({0: 1})):
        with pytest.raises(NemoLiteError, match=f"{type(idle).__name__} cannot work here"):
            train(tmp_path, callbacks=[idle])


@pytest.mark.parametrize(
    ("summary", "bar"),
    [(shipped.ModelSummary, shipped.TQDMProgressBar), (shipped.RichModelSummary, shipped.RichProgressBar)],
)
def test_the_observers_take_effect(tmp_path, capfd, summary, bar):
    stopping = shipped.EarlyStopping("val_loss", min_delta=100, patience=2)
    callbacks = [
        summary(),
        bar(),
        stopping,
        shipped.DeviceStatsMonitor(),
        shipped.LearningRateMonitor(log_momentum=True, log_weight_decay=True),
        shipped.ThroughputMonitor(batch_size_fn=lambda _: 2, window_size=2),
        shipped.LambdaCallback(on_train_end=lambda *_: (tmp_path / "ended").touch()),
        shipped.ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=2, save_last=True),
        shipped.SpikeDetection(),
    ]
    overrides = validated(), "trainer.val_check_interval=1", "logger=csv"
    assert train(tmp_path / "run", *SHARDED, *overrides, callbacks=callbacks).metrics["step"] == 3
    said = "".join(capfd.readouterr())
    assert "Trainable params" in said and "Epoch 0" in said and (tmp_path / "ended").exists()
    for name in ("step=2", "last"):
        assert StoredCheckpoint.open(tmp_path / f"saved/{name}.ckpt").checked().manifest.step >= 2
    with (tmp_path / "run/csv/version_0/metrics.csv").open() as file:
        columns = " ".join(next(csv.reader(file)))
    for name in ("DeviceStatsMonitor", "-momentum", "-weight_decay", "train/samples_per_sec"):
        assert name in columns


def test_a_timer_stops_all_ranks(tmp_path):
    timer = shipped.Timer({"hours": 1})
    use_up_the_hour = At(2, lambda _: setattr(timer, "_offset", 3600))
    assert train(tmp_path, *SHARDED, callbacks=[use_up_the_hour, timer]).metrics["step"] == 2


class Spoil(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, *_):
        if trainer.global_step == 5:
            outputs["loss"] *= 10


def test_spike_detection_resumes_and_finds_a_spike(tmp_path):
    preempt(tmp_path / "run", 4, callbacks=[shipped.SpikeDetection()])
    train(tmp_path / "run", "resume=auto", callbacks=[shipped.SpikeDetection()])
    assert_same_run(tmp_path / "run", unbroken())
    with pytest.raises(RuntimeError, match="Training spike detected"):
        train(tmp_path / "spike", *SHARDED, callbacks=[Spoil(), shipped.SpikeDetection()])


def fail(_module):
    raise KeyError("a bug")


def test_a_save_on_an_exception_needs_every_rank_and_never_hangs(tmp_path):
    def callbacks(*ranks):
        return [*(At(3, fail, rank) for rank in ranks), shipped.OnExceptionCheckpoint(tmp_path)]

    impatient = At(
        1, lambda _: setattr(shipped_callbacks, "_WAIT_FOR_FAILURES", timedelta(seconds=1)), rank=1
    )
    started = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?s)Rank 1 failed.*a bug"):
        train(tmp_path / "one", *SHARDED, "parallel.timeout_minutes=2", callbacks=[impatient, *callbacks(1)])
    assert time.monotonic() - started < 100 and not (tmp_path / "on_exception.ckpt").exists()
    with pytest.raises(RuntimeError, match="a bug"):
        train(tmp_path / "both", *SHARDED, callbacks=callbacks(0, 1))
    assert StoredCheckpoint.open(tmp_path / "on_exception.ckpt").checked().manifest.step == 2
