import json
from math import exp, log

import pytest
import torch

from nemo_lite.config.labels import LabelSpace
from nemo_lite.tasks import build_prediction_task
from tests.tasks.helpers import MULTI, REGRESSION, SINGLE, scored, task_for

PAIRS = scored(
    [[[-1, -1], [-3, 0]], [[-4, 0], [-1, 0]]],
    reference=[[[-3, -5], [-2, 0]], [[-3, 0], [-2, 0]]],
    counts=[[4, 2], [1, 1]],
)


def classifier(label_space):
    return build_prediction_task("seq_cls", label_space)


def test_perplexity():
    task = task_for("sft")
    rows = scored([[[9, -4, 0]], [[9, -3, 1]]], counts=[[1], [3]])
    assert task.metrics(rows) == pytest.approx({"perplexity": exp(1.75), "token_accuracy": 0.25})
    assert "perplexity" not in task.metrics(scored([[[0, -1e4, 0]]]))


def test_kto():
    def metrics(labels):
        outputs, reference = [[[-1, 0]], [[-2.75, 0]], [[-4, 0]]], [[[-3, 0]]] * 3
        return task_for("kto").metrics(scored(outputs, reference, labels=labels, kl=[0.5, 0.5, 2.0]))

    assert metrics([[1], [1], [0]]) == pytest.approx(
        {
            "reward_chosen": 0.1125,
            "reward_rejected": -0.1,
            "reward_margin": 0.2125,
            "kl": 1.0,
            "accuracy": 2 / 3,
        }
    )
    assert metrics([[1]] * 3) == pytest.approx({"reward_chosen": 0.125 / 3, "kl": 1.0, "accuracy": 1 / 3})


def test_reward():
    task = build_prediction_task("reward", None)
    pairs = scored([[[2], [1]], [[0], [4]], [[1], [1]]])
    assert task.metrics(pairs) == pytest.approx(
        {"accuracy": 1 / 3, "reward_chosen": 1.0, "reward_rejected": 2.0, "reward_margin": -1.0}
    )
    predictions = task.predict(pairs.outputs)
    assert [row["prediction"] for row in predictions] == ["chosen", "rejected", "tie"]
    assert predictions[1]["scores"] == {"chosen": 0.0, "rejected": 4.0}
    single = scored([[[0.5]]])
    assert task.predict(single.outputs) == [{"prediction": 0.5, "scores": {"reward": 0.5}}]
    assert task.metrics(single) == {}


def test_single_label():
    # a: 2 hits, 3 labels, 2 predictions. b: 1 hit, 1 label, 2 predictions. c never occurs.
    rows = scored(torch.eye(3)[[0, 0, 1, 1], None], labels=[[0], [0], [0], [1]])
    assert classifier(SINGLE).metrics(rows) == pytest.approx({"accuracy": 0.75, "f1": (4 / 5 + 2 / 3) / 2})
    assert classifier(SINGLE).metrics(scored(rows.outputs)) == {}


def test_multi_label():
    rows = scored([[[1, 1, -1]], [[1, -1, -1]], [[-1, -1, -1]]], labels=[[1, 0, 0], [1, 1, 0], [0, 0, 0]])
    assert classifier(MULTI).metrics(rows) == pytest.approx({"accuracy": 1 / 3, "f1": 0.5, "f1_micro": 2 / 3})
    assert classifier(MULTI).metrics(scored([[[-1, -1, -1]]], labels=[[0, 0, 0]])) == {"accuracy": 1.0}


def test_regression():
    task = classifier(REGRESSION)
    rows = scored([[[1]], [[2]], [[3]]], labels=[[1], [5], [3]])
    assert task.metrics(rows) == pytest.approx({"mse": 3.0, "mae": 1.0, "pearson": 0.5})
    assert task.metrics(scored(rows.outputs, labels=[[0.1]] * 3)).keys() == {"mse", "mae"}
    assert task.metrics(scored([[[1]]], labels=[[3]])) == {"mse": 4.0, "mae": 2.0}


@pytest.mark.parametrize(
    ("label_space", "outputs", "prediction", "scores"),
    [
        (SINGLE, [0, log(5), log(2)], "b", {"a": 1 / 8, "b": 5 / 8, "c": 2 / 8}),
        (MULTI, [log(3), -log(3), log(4)], ["a", "c"], {"a": 0.75, "b": 0.25, "c": 0.8}),
        (REGRESSION, [1.5], 1.5, {"value": 1.5}),
        (LabelSpace("regression", ("x", "y")), [1.5, -2], [1.5, -2], {"x": 1.5, "y": -2}),
    ],
)
def test_predictions(label_space, outputs, prediction, scores):
    rows = json.loads(json.dumps(classifier(label_space).predict(torch.tensor([[outputs]]))))
    assert rows == [{"prediction": prediction, "scores": pytest.approx(scores)}]
