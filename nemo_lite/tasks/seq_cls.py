"""Sequence classification: single-label, multi-label and regression."""

from typing import Any

from torch import Tensor, nn

from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import SEQ_CLS
from nemo_lite.losses import LabelledOutputs
from nemo_lite.tasks.base import Scored, Task, Totals, losses_of
from nemo_lite.tasks.build_loss import build_loss


class ClassificationTask(Task):
    spec = SEQ_CLS

    def __init__(self, loss: nn.Module, label_space: LabelSpace | None) -> None:
        super().__init__()
        assert label_space is not None and label_space.problem_type is not None
        self.row_loss, self.problem_type, self.names = loss, label_space.problem_type, label_space.names

    @classmethod
    def build(cls, settings: Settings, label_space: LabelSpace | None) -> Task:
        return cls(build_loss(settings), label_space)

    def predict(self, outputs: Tensor) -> list[dict[str, Any]]:
        logits = outputs[:, 0]
        predictions: list[Any]
        if self.problem_type == "single_label_classification":
            scores, predictions = logits.softmax(-1), [self.names[i] for i in logits.argmax(-1).tolist()]
        elif self.problem_type == "multi_label_classification":
            scores = logits.sigmoid()
            predictions = [[self.names[i] for i, x in enumerate(row) if x > 0] for row in logits.tolist()]
        else:
            scores, predictions = logits, logits.squeeze(-1).tolist()
        return [
            {"prediction": prediction, "scores": dict(zip(self.names, row, strict=True))}
            for prediction, row in zip(predictions, scores.tolist(), strict=True)
        ]

    def _loss(self, scored: Scored, totals: Totals) -> Tensor:
        return losses_of(self.row_loss, self._rows(scored), len(scored.outputs)).sum() / totals.rows

    def _metrics(self, scored: Scored) -> dict[str, Tensor]:
        if scored.labels.shape[1] == 0:
            return {}
        rows = self._rows(scored)
        if self.problem_type == "single_label_classification":
            return _single_label_metrics(rows.outputs, rows.labels)
        if self.problem_type == "multi_label_classification":
            return _multi_label_metrics(rows.outputs, rows.labels)
        return _regression_metrics(rows.outputs.double(), rows.labels.double())

    def _rows(self, scored: Scored) -> LabelledOutputs:
        is_index = self.problem_type == "single_label_classification"
        labels = scored.labels[:, 0].long() if is_index else scored.labels
        return LabelledOutputs(outputs=scored.outputs[:, 0], labels=labels, problem_type=self.problem_type)


def _single_label_metrics(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    # Counted by class, since a confusion matrix for every step grows with the square of the classes.
    predicted, classes = logits.argmax(-1), logits.shape[1]
    hits = labels[predicted == labels].bincount(minlength=classes).double()
    mentions = labels.bincount(minlength=classes) + predicted.bincount(minlength=classes)
    # As in scikit-learn, a class that is neither a label nor a prediction stays out of the mean.
    return {"accuracy": hits.sum() / len(labels), "f1": (2 * hits / mentions).nanmean()}


def _multi_label_metrics(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    predicted, labels = logits > 0, labels > 0
    hits, mentions = (predicted & labels).sum(0).double(), predicted.sum(0) + labels.sum(0)
    return {
        "accuracy": (predicted == labels).all(-1).double().mean(),
        "f1": (2 * hits / mentions).nanmean(),
        "f1_micro": 2 * hits.sum() / mentions.sum(),
    }


def _regression_metrics(values: Tensor, labels: Tensor) -> dict[str, Tensor]:
    errors, x, y = values - labels, values - values.mean(0), labels - labels.mean(0)
    correlations = (x * y).sum(0) / (x.norm(dim=0) * y.norm(dim=0))
    return {"mse": errors.square().mean(), "mae": errors.abs().mean(), "pearson": correlations.nanmean()}
