import csv

import pytest

from nemo_lite.config.labels import LabelSpace
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import assistant, user

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
NUMBERED = ("LABEL_0", "LABEL_1", "LABEL_2")


def rows(*labels):
    return [{"text": f"row {index}", "label": label} for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("labels", "asked", "problem", "names", "encoded"),
    [
        (["dog", "${cat}", "dog"], None, SINGLE, ("${cat}", "dog"), [[1], [0], [1]]),
        ([1, 0], None, SINGLE, ("0", "1"), [[1], [0]]),
        ([10, -1, 2], None, SINGLE, ("-1", "2", "10"), [[2], [0], [1]]),
        ([True, False], None, SINGLE, ("False", "True"), [[1], [0]]),
        ([1.0, 0.0], SINGLE, SINGLE, ("0", "1"), [[1], [0]]),
        ([1, 0.5], None, REGRESSION, NUMBERED[:1], [[1], [0.5]]),
        ([3, 5], REGRESSION, REGRESSION, NUMBERED[:1], [[3], [5]]),
        ([[0.5, 2], [1, 3]], None, REGRESSION, NUMBERED[:2], [[0.5, 2], [1, 3]]),
        ([["b", "a"], [], ["b"]], None, MULTI, ("a", "b"), [[1, 1], [0, 0], [0, 1]]),
        ([[0, 1], [1], []], None, MULTI, ("0", "1"), [[1, 1], [0, 1], [0, 0]]),
        ([[0, 1, 1], [1, 0, 0]], None, MULTI, NUMBERED, [[0, 1, 1], [1, 0, 0]]),
        (["a", "b"], MULTI, MULTI, ("a", "b"), [[1, 0], [0, 1]]),
    ],
)
def test_labels_decide_the_problem(project, labels, asked, problem, names, encoded):
    data = project.prepare(rows(*labels), "seq_cls", problem_type=asked)
    assert data.label_space == LabelSpace(problem, names)
    assert data.train.labels.tolist() == encoded


def test_a_csv_sorted_by_label_shows_all_its_classes(project, tmp_path):
    names = [f"intent_{index:02}" for index in range(77)]
    with open(tmp_path / "bank.csv", "w", newline="") as file:
        table = [(f'My card,\n"number" {copy}', name) for name in reversed(names) for copy in range(10)]
        csv.writer(file).writerows([("text", "category"), *table])
    data = project.prepare(str(tmp_path / "bank.csv"), "seq_cls", columns={"label": "category"})
    assert len(data.train) == 770 and data.label_space.names == tuple(names)
    assert project.texts(data.train[0]) == ['<|bos|>My card,\n"number" 0'] and data.train[0].label == [76]


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (["a", 1], {}, "line 2: the label 1 is a number, but that of .*line 1 is text"),
        (["a", ["a"]], {}, "line 2: .* is a list, but that of .*line 1 is one value"),
        (["a", None], {}, "line 2: the row has no label"),
        (["a", "a"], {}, "only the class 'a'"),
        ([[], []], {}, "no class"),
        ([1.5, 1e39], {}, "line 2: .* too large"),
        ([[1.5], [1.5, 2]], {}, "line 2: regression needs the same number"),
        (["a", "b"], {"problem_type": REGRESSION}, "line 1: the label is text"),
        ([1, 1.5], {"problem_type": SINGLE}, "line 2: the label is a fraction"),
        ([["a"], ["a", "b"]], {"problem_type": SINGLE}, "line 2: the label is a list"),
        (["a", "b"], {"val": rows("a", "c")}, "val.jsonl, line 2: the label 'c' is no class seen"),
        ([0, 1], {"test": rows(2)}, "test.jsonl, line 1: the label 2 is no class seen"),
        (["a", "b"], {"val": rows(0)}, "val.jsonl, line 1: the label 0 is no class seen"),
    ],
)
def test_bad_labels_are_named_with_their_row(project, train, options, message):
    with pytest.raises(NemoLiteError, match=message):
        project.prepare(rows(*train), "seq_cls", **options)


def test_a_kept_head_keeps_its_order(project):
    project.model(head=["pos", "neg", "mid"], problem_type=SINGLE)
    for labels in ["mid", "pos"], [2, 0]:
        data = project.prepare(rows(*labels), "seq_cls")
        assert data.label_space.names == ("pos", "neg", "mid") and data.train.labels.tolist() == [[2], [0]]
    fresh = project.prepare(rows("y", "x"), "seq_cls", model={"reset_head": True})
    assert fresh.label_space.names == ("x", "y")


def test_a_head_without_names_takes_the_labels_names(project):
    project.model(head=NUMBERED[:2])
    assert project.prepare(rows("y", "x"), "seq_cls").label_space.names == ("x", "y")


def test_a_regression_head_reads_whole_numbers_as_values(project):
    project.model(head=["stars"], problem_type=REGRESSION)
    assert project.prepare(rows(1, 5), "seq_cls").label_space == LabelSpace(REGRESSION, ("stars",))


@pytest.mark.parametrize(
    ("task", "train", "message"),
    [
        ("seq_cls", rows("x", "y"), "head of size 3, but the labels need 2"),
        ("seq_cls", rows(0, 1), "head of size 3, but the labels need 2"),
        ("seq_cls", rows(0.5), "head of size 3, but the labels need 1"),
        ("seq_cls", rows(0, 3), "line 2: the label 3 is outside the head's range, 0 to 2"),
        ("seq_cls", rows("pos", "neg", "odd"), "line 3: the model's head has no class 'odd'"),
        ("reward", [{"chosen": "a", "rejected": "b"}], "head of size 3, but a reward model needs 1"),
    ],
)
def test_labels_that_do_not_fit_a_kept_head_point_to_reset_head(project, task, train, message):
    project.model(head=["pos", "neg", "mid"], problem_type=SINGLE)
    with pytest.raises(NemoLiteError, match=f"{message}.*model.reset_head=true"):
        project.prepare(train, task)


def test_a_classifier_predicts_with_or_without_labels(project):
    project.model(head=["pos", "neg"])
    labelled = project.predict([{"text": "far too long", "label": "pos"}, *rows("neg")], max_length=8)
    assert (labelled.task, labelled.label_space) == ("seq_cls", LabelSpace(SINGLE, ("pos", "neg")))
    assert labelled.has_labels and labelled.examples.labels.tolist() == [[1]]
    assert len(labelled.rows) == 2 and labelled.examples.source_rows.tolist() == [1]

    partly = project.predict(rows("neg", None))
    assert not partly.has_labels and partly.examples.labels.shape == (2, 0)
    assert "only 1 of 2 rows have a label" in partly.warnings[0]


def test_a_reward_model_scores_a_single_answer_as_it_does_in_a_pair(project):
    project.model(head=NUMBERED[:1])
    chat = [user("Q"), assistant("A")]
    pairs = project.predict(
        [{"prompt": "Q", "chosen": "A", "rejected": "B"}, {"messages": chat, "rejected_response": "B"}]
    )
    singles = project.predict([{"prompt": "Q", "completion": "A"}, {"messages": chat}, {"text": "QA"}])
    assert (pairs.task, pairs.has_labels, singles.has_labels) == ("reward", True, False)
    plain, conversation = (project.texts(example)[:1] for example in pairs.examples)
    assert [project.texts(example) for example in singles.examples] == [plain, conversation, plain]


def test_prediction_needs_a_head(project):
    with pytest.raises(NemoLiteError, match="has no head"):
        project.predict(rows("a"))


def test_minus_one_hides_a_class_unless_it_is_one(project):
    project.model(head=["pos", "neg"])
    hidden = project.predict(rows(-1, -1))
    assert not hidden.has_labels and "only 0 of 2 rows have a label" in hidden.warnings[0]
    project.model(head=["-1", "1"])
    assert project.predict(rows(1, -1)).examples.labels.tolist() == [[1], [0]]


def test_a_number_is_no_index_of_a_head_that_has_numbers_as_names(project):
    project.model(head=["1", "2", "other"], problem_type=SINGLE)
    with pytest.raises(NemoLiteError, match="line 1: the model's head has no class 0"):
        project.prepare(rows(0, 1, 2), "seq_cls")
    with pytest.raises(NemoLiteError, match="line 1: the label 0 is no class"):
        project.predict(rows(0, 1))


@pytest.mark.parametrize("cell", ["n/a", '"1,250.75"', "#DIV/0!", "inf", "about 3.5"])
def test_one_odd_cell_does_not_turn_scores_into_classes(project, cell):
    (path := project.folder / "scores.csv").write_text(f"text,label\na,1.5\nb,{cell}\nc,2.25\nd,0.5\n")
    with pytest.raises(NemoLiteError, match=r"scores.csv, line 3 has .* most labels are numbers"):
        project.prepare(str(path), "seq_cls")
    classes = tuple(sorted(["0.5", "1.5", "2.25", cell.strip('"')]))
    for meant in {"problem_type": SINGLE}, {"is_resumed": True}:
        assert project.prepare(str(path), "seq_cls", **meant).label_space == LabelSpace(SINGLE, classes)
