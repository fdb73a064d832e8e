"""A run that is stopped and resumed is the unbroken run."""

import datetime
import json
import shutil
import types

import pytest

from nemo_lite import NemoLiteError
from nemo_lite.commands.train import resume
from nemo_lite.support.cache import hash_of
from tests.models import make_model, metric_lines, write_rows
from tests.run.runs import (
    ROWS,
    WORDS,
    Steps,
    assert_same_run,
    contents,
    preempt,
    saved_steps,
    train,
    unbroken,
    validated,
)


def steps_with(folder, name):
    return [line["step"] for line in metric_lines(folder, name)]


def test_rows_and_losses_are_those_of_the_unbroken_run(tmp_path):
    whole, parts = Steps(), Steps()
    train(tmp_path / "whole", callbacks=[whole])
    preempt(tmp_path / "run", 2, callbacks=[parts])
    assert list(parts.rows) == [1, 2]
    train(tmp_path / "run", "resume=auto", callbacks=[parts])
    assert parts.rows == whole.rows and len(whole.rows) == 9 and whole.rows[1] != whole.rows[4]
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("schedule", "stops", "validations"),
    [
        ([], [3, 4, 8], [0, 3, 6, 8]),
        (
            ["trainer.val_check_interval=5", "optim.schedule=linear", "optim.warmup_steps=4"],
            [3, 5],
            [0, 5, 8],
        ),
        (
            ["+trainer.check_val_every_n_epoch=2", "+trainer.min_epochs=2", "data.global_batch_size=5"],
            [6],
            [0, 6, 8],
        ),
    ],
)
def test_rates_validations_and_the_test_stand_once_across_resumes(tmp_path, schedule, stops, validations):
    overrides = [validated(), validated().replace("data.val", "data.test"), "trainer.max_steps=8", *schedule]
    for step in stops:
        preempt(tmp_path, step, *overrides)
    train(tmp_path, "resume=auto", *overrides)
    assert steps_with(tmp_path, "loss") == list(range(1, 9))
    assert steps_with(tmp_path, "val_loss") == validations
    assert steps_with(tmp_path, "test_loss") == [8]
    assert_same_run(tmp_path, unbroken(*overrides))


def test_the_reference_is_still_the_first_model(tmp_path, capsys):
    # The caches are private, as another test's layout would leave other rounding in the shared one.
    whole, cache = unbroken(f"cache_dir={tmp_path / 'other'}", task="dpo"), f"cache_dir={tmp_path / 'cache'}"
    preempt(tmp_path / "run", 2, cache, task="dpo")
    preempt(tmp_path / "run", 4, cache, task="dpo")
    assert capsys.readouterr().out.count("came from the cache") == 1
    shutil.rmtree(tmp_path / "cache" / "reference")
    train(tmp_path / "run", "resume=auto", cache, task="dpo")
    assert "came from the cache" not in capsys.readouterr().out
    assert metric_lines(tmp_path / "run")[4]["loss"] < 0.68  # Against itself a model has a loss of ln 2.
    assert_same_run(tmp_path / "run", whole)


def test_a_template_keeps_the_first_days_date(tmp_path, monkeypatch):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ strftime_now('%d %b') }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    rows = [{"messages": [{"role": role, "content": w} for role in ("user", "assistant")]} for w in WORDS]
    overrides = [f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", f"data.chat_template={template}"]

    def on_day(day):
        date = types.SimpleNamespace(today=lambda: datetime.date(2030, 1, day))
        monkeypatch.setattr(resume, "datetime", types.SimpleNamespace(date=date))

    whole, resumed, other_day = Steps(), Steps(), Steps()
    on_day(1)
    train(tmp_path / "whole", *overrides, "trainer.max_steps=2", callbacks=[whole])
    preempt(tmp_path / "run", 1, *overrides, "trainer.max_steps=2")
    on_day(2)
    train(tmp_path / "run", "resume=auto", *overrides, "trainer.max_steps=2", callbacks=[resumed])
    train(tmp_path / "other", *overrides, "trainer.max_steps=2", callbacks=[other_day])
    assert resumed.rows[2] == whole.rows[2] != other_day.rows[2]


@pytest.fixture
def finished(tmp_path):
    """Nine steps, with checkpoints of steps 8 and 9."""
    return shutil.copytree(unbroken("checkpoint.every_n_steps=2"), tmp_path / "run")


def steps_of_auto(folder, *overrides):
    steps = Steps()
    train(folder, "resume=auto", *overrides, callbacks=[steps])
    return list(steps.rows)


def test_auto_leaves_a_finished_run_alone(finished):
    before = contents(finished)
    result = train(finished, "resume=auto")
    assert result.metrics["loss"] == metric_lines(finished)[-1]["loss"]
    assert contents(finished) == before


def test_a_finished_run_is_reported_though_its_metrics_are_damaged_or_gone(finished, capsys):
    (finished / "metrics.jsonl").write_text("5\n[1]\n")
    assert train(finished, "resume=auto").metrics == {}
    (finished / "metrics.jsonl").unlink()
    assert train(finished, "resume=auto").metrics == {}
    assert capsys.readouterr().out.count("Done after 9 steps.") == 2


def test_the_advice_for_a_damaged_record_works(finished, tmp_path):
    (finished / "run.json").write_text("{")
    with pytest.raises(NemoLiteError, match=r"run\.json is damaged.*another output_dir.*resume=PATH"):
        train(finished, "resume=auto")
    assert_same_run(train(tmp_path / "other", f"resume={finished}").output_dir, unbroken())


def test_auto_finishes_a_missing_export(finished):
    shutil.rmtree(finished / "hf")
    assert steps_of_auto(finished) == []
    assert_same_run(finished, unbroken())


@pytest.mark.parametrize(
    ("name", "length"),
    [("model.safetensors", -1), ("model.safetensors", None), ("tokenizer.json", 50), ("config.json", 0)],
)
def test_auto_writes_a_cut_off_export_again(finished, name, length):
    content = (path := finished / "hf" / name).read_bytes()
    path.unlink() if length is None else path.write_bytes(content[:length])
    assert steps_of_auto(finished) == [] and path.read_bytes() == content


def test_auto_keeps_a_users_edit_of_the_export(finished):
    (finished / "hf/tokenizer_config.json").write_text("{}")
    before = contents(finished)
    assert steps_of_auto(finished) == [] and contents(finished) == before


@pytest.mark.parametrize("damage", ["no manifest", "broken manifest", "short file", "missing file"])
def test_auto_passes_over_a_half_written_checkpoint(finished, damage, capsys):
    last = finished / "checkpoints" / "step-000009"
    shutil.rmtree(finished / "hf")
    shutil.copytree(last, last.with_name(".step-000010.partial"))
    path = last / ("nemo_lite.json" if "manifest" in damage else "__0_0.distcp")
    if damage in ("broken manifest", "short file"):
        path.write_bytes(path.read_bytes()[:100])
    else:
        path.unlink()
    assert steps_of_auto(finished) == [9]
    assert "step-000009" in capsys.readouterr().err
    assert saved_steps(finished) == [8, 9] and (finished / "set_aside/step-000009/.metadata").exists()
    assert_same_run(finished, unbroken())


def test_a_minimum_beyond_the_runs_length_is_refused_only_in_a_new_run(finished, tmp_path):
    overrides = "trainer.max_steps=10", "+trainer.min_epochs=4"
    with pytest.raises(NemoLiteError, match="asks for more than this run's 10 steps"):
        train(tmp_path / "new", *overrides)
    assert steps_of_auto(finished, *overrides) == [10]


def test_auto_goes_on_for_more_steps(tmp_path):
    constant = "optim.schedule=constant"
    assert steps_of_auto(tmp_path, constant, "trainer.max_steps=2") == [1, 2]
    assert steps_of_auto(tmp_path, constant, "trainer.max_steps=4") == [3, 4]
    assert_same_run(tmp_path, unbroken(constant, "trainer.max_steps=4"))


def test_a_change_to_a_resume_invariant_is_refused_by_name(finished, tmp_path):
    before = contents(finished)
    reversed_rows = write_rows(tmp_path / "rows.jsonl", ROWS["sft"][::-1])
    changes = {
        "optim.lr=1e-4": r"optim.lr \(0.003 before, 0.0001 now\)",
        "data.global_batch_size=2": "data.global_batch_size",
        "seed=1": "seed",
        "precision=bf16": "precision",
        "peft=lora": "peft.name",
        f"model.path={make_model(tmp_path / 'model')}": r"model.path \(another model\)",
        f"data.train={reversed_rows}": r"data.train \(other training",
        "trainer.max_steps=5": "step 9, past this run's 5 steps",
    }
    for override, message in changes.items():
        with pytest.raises(NemoLiteError, match=message):
            train(finished, "resume=auto", override)
    assert contents(finished) == before


def test_a_path_goes_on_in_a_new_folder_and_not_over_later_checkpoints(finished, tmp_path):
    before, earlier = contents(finished), finished / "checkpoints" / "step-000008"
    train(tmp_path / "new", f"resume={earlier}")
    assert_same_run(tmp_path / "new", finished)
    for folder, path, message in [
        (finished, earlier, "would overwrite later checkpoints"),
        (finished, tmp_path / "new", "holds another run"),
        (tmp_path / "none", tmp_path / "nowhere", "no checkpoint folder"),
        (tmp_path / "none", finished / "hf", "not a whole nemo_lite checkpoint"),
    ]:
        with pytest.raises(NemoLiteError, match=message):
            train(folder, f"resume={path}")
    assert contents(finished) == before and not (tmp_path / "none").exists()


def test_a_newer_format_is_refused_and_not_passed_over(finished):
    manifest = finished / "checkpoints" / "step-000009" / "nemo_lite.json"
    values = json.loads(manifest.read_text()) | {"format_version": 99}
    del values["checksum"]
    manifest.write_text(json.dumps(values | {"checksum": hash_of(values)}))
    with pytest.raises(NemoLiteError, match="needs a newer nemo_lite"):
        train(finished, "resume=auto")
