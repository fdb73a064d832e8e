"""Several steps through `nemo_lite.train` against TRL's and transformers' own trainers, in fp32."""

import pytest
from safetensors.torch import load_file

from tests.models import make_model, metric_lines, train, write_rows
from tests.reference_trainers import run_reference
from tests.rows import HEADS, TASKS, make_rows

# Eleven rows make batches of 4, 4 and 3. A large eps keeps Adam from magnifying rounding in tiny gradients.
OPTIM = {"lr": 1e-3, "weight_decay": 0.1, "clip_grad": 1.0, "eps": 1e-4}
LAYOUTS = {
    "packed": "data.micro_batch_tokens=64",
    "padded": "data.padding_free=false data.micro_batch_size=3",
    "dp2": "trainer.devices=2 data.micro_batch_tokens=64",
    "dp2 padded": "trainer.devices=2 data.padding_free=false data.micro_batch_size=1",
    "tp2 pp2": "trainer.devices=4 parallel.tp=2 parallel.pp=2 data.micro_batch_tokens=64",
    "gtp2 overlap": "trainer.devices=4 parallel.gtp=2 parallel.overlap_grad_reduce=true "
    "parallel.overlap_param_gather=true data.micro_batch_tokens=64",
}


def assert_trains_alike(folder, task, overrides, steps, model=None, **trl_options):
    path = make_model(folder / "model", HEADS.get(task), **model or {})
    rows = make_rows(task, count=11)
    losses, norms, weights = run_reference(
        task, path, rows, global_batch_size=4, steps=steps, **OPTIM, **trl_options
    )
    recipe = [f"task={task}", f"model.path={path}", f"data.train={write_rows(folder / 'rows.jsonl', rows)}"]
    recipe += ["data.shuffle=false", "data.global_batch_size=4", f"trainer.max_steps={steps}"]
    recipe += ["optim.schedule=constant", *(f"optim.{key}={value}" for key, value in OPTIM.items())]
    result = train(folder / "run", *recipe, "checkpoint.keep_last=0", *overrides.split())

    lines = metric_lines(result.output_dir)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=2e-5, abs=2e-5)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
    before = load_file(path / "model.safetensors")
    exported = load_file(result.hf_dir / "model.safetensors")
    assert exported.keys() == before.keys()
    for name, ours in exported.items():
        update = weights[name] - before[name]
        assert (ours - weights[name]).norm() < 1e-3 * update.norm(), name
    return lines


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("task", TASKS)
def test_every_task(task, layout, tmp_path):
    assert_trains_alike(tmp_path, task, LAYOUTS[layout], steps=5)


@pytest.mark.parametrize(
    ("task", "layout"), [("sft", "dp2"), ("sft", "dp2 padded"), ("dpo", "gtp2 overlap"), ("kto", "tp2 pp2")]
)
def test_on_several_ranks(task, layout, tmp_path):
    assert_trains_alike(tmp_path, task, LAYOUTS[layout], steps=4, model={"tie_word_embeddings": True})


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_schedules(schedule, tmp_path):
    overrides = f"optim.schedule={schedule} optim.warmup_steps=0.3"
    lines = assert_trains_alike(
        tmp_path, "sft", overrides, steps=6, lr_scheduler_type=schedule, warmup_steps=0.3
    )
    assert [line["lr"] for line in lines[:3]] == pytest.approx([0, 5e-4, 1e-3])


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_dpo_options_reach_the_step(layout, tmp_path):
    overrides = (
        f"{LAYOUTS[layout]} loss=mix +loss.weights={{ipo:0.01,hinge:0.5}} loss.beta=0.3 task.rpo_alpha=0.7"
    )
    options = {"loss_type": ["ipo", "hinge", "sft"], "loss_weights": [0.01, 0.5, 0.7], "beta": 0.3}
    assert_trains_alike(tmp_path, "dpo", overrides, steps=3, **options)


def test_a_warm_up_longer_than_the_run_is_reported(tmp_path, capsys):
    train(tmp_path, "trainer.max_steps=2", "optim.warmup_steps=10")
    assert "outlasts the run" in capsys.readouterr().err


def test_ld_alpha_weights_the_longer_answers_tail(tmp_path):
    assert_trains_alike(tmp_path, "dpo", "loss.ld_alpha=0.4", steps=3, ld_alpha=0.4)
