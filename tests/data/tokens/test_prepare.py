"""The samples, the validation split, the cache and the workers."""

import datetime
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nemo_lite.data import code_stamp
from nemo_lite.data.prepare import prepare_data, prepare_evaluation
from nemo_lite.data.tokens.build import Builder
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import DAY, Project, assistant, edit_json, user

ROWS = [{"prompt": f"Q{index}", "completion": "A" * (index % 7)} for index in range(1000)]


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "reward", "seq_cls"])
def test_each_task_has_a_sample_with_a_validation_part(project, task):
    data = pickle.loads(pickle.dumps(project.prepare(None, task)))
    assert len(data.train) >= 80 and len(data.val) >= 20 and data.test is None
    assert "bundled sample" in data.notes[0] and data.warnings == []
    assert (data.label_space is not None) == (task in ("reward", "seq_cls"))
    for index, example in enumerate(data.train):
        assert data.train.lengths[index].tolist() == [len(sequence) for sequence in example.sequences]
        assert data.train.target_counts[index].tolist() == [s.is_target.sum() for s in example.sequences]
        assert len({s.tokens[: example.prompt_length].tobytes() for s in example.sequences}) == 1
        assert not any(s.is_target[: max(1, example.prompt_length)].any() for s in example.sequences)
    assert project.prepare(None, task, val_fraction=0).val is None


@pytest.mark.parametrize("task", ["sft", "dpo", "kto"])
def test_val_fraction_keeps_equal_prompts_together_and_follows_the_seed(project, task):
    rows = [
        {"messages": [user(f"Q{index % 20}"), assistant(f"A{index}")], "rejected_response": "No"}
        for index in range(100)
    ]
    data = project.prepare(rows, task, val_fraction=0.25)
    assert len(data.train) == 3 * len(data.val)
    assert sorted({*data.train.source_rows, *data.val.source_rows}) == list(range(100))
    assert not set(data.train.source_rows % 20) & set(data.val.source_rows % 20)
    assert project.prepare(rows, task, val_fraction=0.25, seed=1).val.fingerprint != data.val.fingerprint


def test_val_fraction_keeps_equal_token_id_prompts_together(project):
    rows = [{"prompt": [index % 4, 9], "completion": [index]} for index in range(20)]
    assert len(set(project.prepare(rows, val_fraction=0.25).val.source_rows % 4)) == 1


def test_val_fraction_leaves_no_side_empty(project):
    for fraction in 0.001, 0.999:
        data = project.prepare(ROWS[:2], val_fraction=fraction)
        assert len(data.train) == len(data.val) == 1
    with pytest.raises(NemoLiteError, match=r"usable rows of data.train \(2\) have the same prompt"):
        project.prepare(ROWS[:1] * 2, val_fraction=0.5)


def test_shared_examples_before_each_prompt_do_not_make_prompts_equal(project):
    shots = [user("Example"), assistant("Answer", weight=0)]
    rows = [{"messages": [*shots, user(f"Q{index}"), assistant("A")]} for index in range(4)]
    assert len(project.prepare(rows, val_fraction=0.5).val) == 2


def test_the_fingerprint_follows_content_and_not_paths(project, tmp_path_factory):
    def fingerprint(where, prompt, completion, label):
        row = {"prompt": prompt, "completion": completion, "label": label}
        return where.prepare([row], "kto").train.fingerprint

    first = fingerprint(project, "ab", "c", True)
    assert fingerprint(Project(tmp_path_factory.mktemp("elsewhere")), "ab", "c", True) == first
    for changed in ("ab", "d", True), ("a", "bc", True), ("ab", "c", False):
        assert fingerprint(project, *changed) != first


def test_the_cache_is_reused_until_an_input_changes(project):
    folder, rows = project.model(), [{"messages": [user("Q"), assistant("A")]}, {"text": "x" * 5000}]
    first = project.prepare(rows)
    again = project.prepare(rows, date=datetime.date(2030, 1, 1), seed=5, global_batch_size=3)
    assert again.train.path == first.train.path and again.warnings == first.warnings != []
    assert project.prepare(rows, overlong="truncate").train.path != first.train.path
    template = folder / "chat_template.jinja"
    template.write_text("Hello" + template.read_text())
    assert project.texts(project.prepare(rows).train[0])[0].startswith("Hello")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_cache_entry_that_lost_a_file_is_built_again(project, damage):
    before = project.prepare(ROWS).train
    expected = project.texts(before[0])
    damage(before.path.with_name("tokens.bin"))
    assert project.texts(project.prepare(ROWS).train[0]) == expected


def test_callers_at_the_same_time_tokenize_once(project, monkeypatch):
    settings, calls, add = project.settings(train=ROWS), [], Builder.add
    monkeypatch.setattr(Builder, "add", lambda *arguments: calls.append(add(*arguments)))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: prepare_data(settings, project.source, DAY), range(3)))
    assert len(calls) == 1 and [len(result.train) for result in results] == [1000] * 3


def test_workers_give_the_same_examples(project, tmp_path_factory):
    alone = project.prepare(ROWS, max_length=10, num_workers=1)
    shared = Project(tmp_path_factory.mktemp("forked")).prepare(ROWS, max_length=10, num_workers=2)
    assert shared.train.fingerprint == alone.train.fingerprint
    assert shared.train.source_rows.tolist() == alone.train.source_rows.tolist()
    assert project.texts(shared.train[-1]) == project.texts(alone.train[-1])
    assert shared.warnings[0].split("First")[0] == alone.warnings[0].split("First")[0]


def test_a_workers_error_names_the_row_and_leaves_no_cache(project):
    with pytest.raises(NemoLiteError, match="line 1001: task=sft needs"):
        project.prepare([*ROWS, {"prompt": "Q"}], num_workers=2)
    assert not [path for path in (project.folder / "cache" / "tokens").iterdir() if path.is_dir()]


def test_a_script_needs_no_main_guard_and_a_cache_hit_no_tokenizer(project):
    cached = project.settings(train=ROWS)
    prepare_data(cached, project.source, DAY)
    ids = project.write("ids.jsonl", [{"prompt": [1], "completion": [2]}] * 2000)
    jobs = pickle.dumps(([cached, project.settings(train=ids, num_workers=2)], project.source, DAY))
    script = project.folder / "script.py"
    script.write_text(
        "import pickle, sys\n"
        "from nemo_lite.data.prepare import prepare_data\n"
        f"jobs, source, day = pickle.loads({jobs!r})\n"
        "print([len(prepare_data(job, source, day).train) for job in jobs])\n"
        "print({'transformers', 'datasets', 'torch'} & sys.modules.keys())\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.stdout == "[1000, 2000]\nset()\n"
    assert result.stderr.startswith("Tokenizing data.train") and "100%" in result.stderr


@pytest.mark.filterwarnings("ignore::FutureWarning")  # about the made-up model type's config
def test_a_tokenizers_own_code_does_not_run_unasked(project):
    folder, witness = project.model(model_type="homemade"), project.folder / "ran"
    (folder / "custom.py").write_text(f"open({str(witness)!r}, 'w').close()\n")
    auto_map = {"AutoTokenizer": [None, "custom.Custom"]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Custom", auto_map=auto_map)
    with pytest.raises(NemoLiteError, match=r"model\.trust_remote_code=true"):
        project.prepare(ROWS[:1])
    assert not witness.exists()


def test_rows_of_another_task_name_that_task(project):
    answer = {"prompt": "Q", "completion": "A"}
    for row, task, suited in [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "sft", "task=dpo or task=reward"),
        (answer, "dpo", "task=sft"),
        (answer | {"label": False}, "reward", "task=kto"),
        ({"text": "Q", "label": "a"}, "kto", "task=seq_cls"),
    ]:
        with pytest.raises(NemoLiteError, match=f"It suits {suited};"):
            project.prepare([row], task)
    with pytest.raises(NemoLiteError, match="1 of 2 rows labelled false"):
        project.prepare([answer | {"label": False}, answer], "sft")
    (warning,) = project.prepare([answer | {"label": True}, answer], "sft").warnings
    assert "1 of 2 rows with a label, which task=sft does not read" in warning


def test_the_caches_follow_the_code_that_fills_them(monkeypatch):
    hashed = []
    monkeypatch.setattr(code_stamp, "file_hash", lambda path: hashed.append(path.as_posix()))
    code_stamp.code_stamp.__wrapped__()
    for name in "hf/tokenizer.py", "data/tokens/chat.py", "data/rows/fields.py", "data/readers/hub.py":
        assert any(path.endswith(name) for path in hashed)


def test_the_validation_split_is_pinned(project):
    rows = [{"prompt": f"Q{index}", "completion": "A"} for index in range(40)]
    assert project.prepare(rows, val_fraction=0.2, seed=7).val.source_rows.tolist() == [
        0,
        3,
        5,
        14,
        18,
        22,
        26,
        38,
    ]


def test_zeroed_tokens_are_not_trained_on(project):
    before = project.prepare(ROWS).train
    expected, path = project.texts(before[0]), before.path.with_name("tokens.bin")
    path.write_bytes(bytes(path.stat().st_size))
    assert project.texts(project.prepare(ROWS).train[0]) == expected


def test_each_example_knows_its_source(project):
    first, second = (
        project.write("a.jsonl", [{"text": "x" * 600}, *ROWS[:6]]),
        project.write("b.jsonl", ROWS[6:9]),
    )
    settings = project.settings(val_fraction=0.3)
    settings = settings.model_copy(
        update={"data": settings.data.model_copy(update={"train": [first, second]})}
    )
    data = pickle.loads(pickle.dumps(prepare_data(settings, project.source, DAY)))
    for split in data.train, data.val:
        assert split.source_names == (first, second)
        assert split.sources.tolist() == [int(row >= 7) for row in split.source_rows]


def test_an_evaluation_reads_only_its_test_rows_and_keeps_the_heads_classes(project):
    project.model(head=["no", "maybe", "yes"], problem_type="single_label_classification")
    settings = project.settings("seq_cls", train="gone.jsonl", test=[{"text": "a", "label": "yes"}])
    data = prepare_evaluation(settings, project.source, DAY)
    assert data.train is data.test and data.test.labels.tolist() == [[2]] and data.val is None
