"""The planner's speeds for several GPUs, its ranking of layouts, and the runs that take its choice."""

import re

import pytest
import torch
from omegaconf import OmegaConf

from nemo_lite import NemoLiteError, load_config
from nemo_lite.bench import workload
from nemo_lite.commands.plan.auto import decide
from nemo_lite.commands.plan.machine import GIB, Machine
from nemo_lite.commands.plan.ranking import Ranking
from nemo_lite.config.parse import parse
from tests.run.runs import assert_same_run, train, unbroken
from tests.test_plan import DOC, model_folder, planned, rate_of, rows_file

# The manual's table of simulated jobs: the shape, the rows and their length, the overrides, rate and peak.
SIMULATED = re.findall(
    r"^\| `([\w-]+)` \| (\d+) of ([\w,-]+)[^|]*\| `(.*)` \| ([\d,]+) \| \d+% \| ([\d.]+) \|",
    DOC.with_name("plan.md").read_text(),
    re.MULTILINE,
)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def job(folder, shape, rows, length):
    """On eight GPUs. Without a `length` the rows have the benchmark's lengths."""
    model = model_folder(folder / "model", **{"max_position_embeddings": 32768} | workload.SHAPES[shape])
    made = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in workload.rows(rows, 0, length)]
    step = [f"data.global_batch_size={rows}", "trainer.max_steps=1", "data.val_fraction=0"]
    return [model, rows_file(folder, made), *step, "trainer.devices=8"]


def decided(*overrides, gpu_memory=None):
    config = load_config(list(overrides))
    settings = parse(config)
    return decide(config, settings, Machine.assume(settings, gpu_memory))


def simulated(folder, number):
    shape, rows, length, overrides, rate, peak = (each.replace(",", "") for each in SIMULATED[number])
    recipe = job(folder, shape, int(rows), int(length) if length.isdigit() else None)
    return recipe, overrides.split(), int(rate), float(peak)


@pytest.mark.parametrize("number", range(4))
def test_the_estimates_are_near_the_simulated_rate_and_peak(tmp_path, number):
    recipe, overrides, rate, peak = simulated(tmp_path, number)
    run, machine = planned(*recipe, *overrides)
    assert rate_of(run, machine) == pytest.approx(rate, rel=0.2)
    assert run.peak.total / GIB == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("number", range(3))
def test_auto_takes_the_layout_that_was_simulated(tmp_path, number):
    recipe, overrides, *_ = simulated(tmp_path, number)
    given = [each for each in overrides if each.startswith(("optim.", "model.backend"))]
    auto, measured = decided(*recipe, *given, "parallel=auto"), parse(load_config(recipe + overrides))
    assert (auto.parallel, auto.model, auto.data) == (measured.parallel, measured.model, measured.data)


def test_each_ranked_layout_is_a_recipe_that_fits_and_auto_takes_the_first(tmp_path):
    recipe = [*job(tmp_path, "8b", 64, None), "parallel.tp=8"]
    run, machine = planned(*recipe, gpu_memory=24)
    choices = Ranking(run, machine).choices({}, keeps_recompute=False)
    assert len(choices) > 2 and choices == sorted(choices, key=lambda choice: choice.seconds)
    for choice in choices[:3]:
        followed, _ = planned(*recipe, *choice.words(run.prepared.settings), gpu_memory=24)
        assert followed.peak.total == choice.peak <= 20 * GIB
    first, _ = planned(*recipe, *choices[0].words(run.prepared.settings), gpu_memory=24)
    auto = decided(*recipe[:-1], "parallel=auto", gpu_memory=24)
    assert (auto.parallel, auto.model) == (first.prepared.settings.parallel, first.prepared.settings.model)
    assert decided(*recipe[:-1], "parallel=auto", "parallel.pp=2").parallel.pp == 2


def test_auto_recomputes_as_few_layers_as_fit(tmp_path):
    recipe = [*job(tmp_path, "8b", 2, 8192), "trainer.devices=1", "peft=lora"]
    assert decided(*recipe, "model.recompute=auto").model.recompute == "none"
    count = decided(*recipe, "model.recompute=auto", gpu_memory=32).model.recompute
    for layers, fits in ((count - 1, False), (count, True)):
        run, machine = planned(*recipe, f"model.recompute={layers}", gpu_memory=32)
        assert machine.holds(run.peak.total) == fits
    with pytest.raises(NemoLiteError, match="No layout fits"):
        decided(*recipe, "model.recompute=auto", gpu_memory=8)
    assert decided(*recipe, "model.recompute=auto", "model.backend=transformers").model.recompute == "full"


def test_a_run_takes_the_choice_and_records_it(tmp_path):
    train(tmp_path, "parallel=auto", "parallel.tp=2", "trainer.devices=2")
    stored = OmegaConf.load(tmp_path / "config.yaml")
    assert (stored.parallel.auto, stored.parallel.tp, stored.model.recompute) == (False, 2, "none")
    assert_same_run(tmp_path, unbroken(), tolerance=1e-4)
