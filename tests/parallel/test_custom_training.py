"""`parallel.all_reduce=custom` in a real run."""

import re
from datetime import timedelta

import lightning
import pytest

from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from tests.models import make_model, metric_lines, train, write_rows
from tests.rows import make_rows
from tests.run import runs
from tests.settings import settings_for


class Routes(lightning.Callback):
    def on_train_end(self, trainer, module):
        self.counts = dict(getattr(trainer.strategy.groups.collection.tp, "counts", {}))


def assert_custom_equals_native(folder, where, model, tolerance):
    recipe = [
        *where.split(),
        f"model.path={make_model(folder / 'model', **model)}",
        f"data.train={write_rows(folder / 'rows.jsonl', make_rows('sft', count=16, longest=150))}",
        "data.global_batch_size=8",
        "parallel.tp=2",
        "parallel.sequence_parallel=false",
        "optim.lr=1e-3",
        "trainer.max_steps=3",
    ]

    def both():  # `train` finds that its ranks run already, as under torchrun
        routes = Routes()
        for kind in ("native", "custom"):
            train(folder / kind, *recipe, f"parallel.all_reduce={kind}", callbacks=[routes])
        return routes.counts

    counts = run_on_ranks(
        both, Hardware.resolve(settings_for(*recipe, "output_dir=unused")), timedelta(minutes=2)
    )
    assert set(counts) == {"one-shot", "two-shot"}, counts
    for native, custom in zip(metric_lines(folder / "native"), metric_lines(folder / "custom"), strict=True):
        assert custom["loss"] == pytest.approx(native["loss"], rel=tolerance)
        assert custom["grad_norm"] == pytest.approx(native["grad_norm"], rel=tolerance)


def test_it_serves_tp_and_gives_the_native_losses(tmp_path):
    assert_custom_equals_native(tmp_path, "trainer.accelerator=cpu trainer.devices=2", {}, tolerance=1e-6)


def test_a_sum_over_the_buffer_is_told_with_a_size_that_serves(tmp_path, capfd):
    def output(name, override):
        layout = "trainer.devices=2", "parallel.tp=2", "parallel.sequence_parallel=false"
        runs.train(tmp_path / name, "trainer.max_steps=1", *layout, override)
        return "".join(capfd.readouterr())

    said = output(
        "small", "parallel.all_reduce={_target_: nemo_lite.plugins.PeerAllReduce, buffer_bytes: 4096}"
    )
    *_, advice = re.findall("To serve them, set '(.*)'", said)
    assert "native: over the buffer" in said and "over the" not in output("advised", advice)
