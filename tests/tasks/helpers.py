from dataclasses import fields
from functools import cache

import torch

from nemo_lite.config.compose import load_config
from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.loss_options import packaged_losses
from nemo_lite.config.parse import parse
from nemo_lite.tasks import Scored, build_task

SINGLE = LabelSpace("single_label_classification", ("a", "b", "c"))
MULTI = LabelSpace("multi_label_classification", ("a", "b", "c"))
REGRESSION = LabelSpace("regression", ("value",))


@cache
def _default_settings(task):
    return parse(load_config([f"task={task}"]))


def settings_with(task, loss=None, rpo_alpha=None, **options):
    """As `task=... loss=... +loss.KEY=...` gives, without the time that Hydra takes to compose."""
    settings = _default_settings(task)
    return settings.model_copy(
        update={
            "loss": {**(packaged_losses()[loss] if loss else settings.loss), **options},
            "task": settings.task.model_copy(update={"rpo_alpha": rpo_alpha}),
        }
    )


def task_for(task, loss=None, label_space=None, **options):
    return build_task(settings_with(task, loss, **options), label_space)


def scored(outputs, reference=None, counts=None, labels=None, kl=None):
    def tensor(values):
        return None if values is None else torch.as_tensor(values, dtype=torch.float32)

    outputs = tensor(outputs)
    return Scored(
        outputs,
        tensor(reference),
        torch.ones(outputs.shape[:2]) if counts is None else tensor(counts),
        torch.zeros(len(outputs), 0) if labels is None else tensor(labels),
        tensor(kl),
    )


def totals_of(rows):
    return rows.totals


def whole_loss(task, rows):
    return task.loss(rows, totals_of(rows))


def map_tensors(rows, change):
    tensors = [getattr(rows, field.name) for field in fields(rows)]
    return Scored(*(None if tensor is None else change(tensor) for tensor in tensors))
