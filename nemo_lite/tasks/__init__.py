"""A task says which per-sequence numbers its loss reads, reduces the loss, and computes the metrics."""

from typing import Literal

from torch import nn

from nemo_lite.config.loss_options import check_loss
from nemo_lite.config.schema import Settings
from nemo_lite.losses import BradleyTerryLoss, ClassificationLoss
from nemo_lite.task_specs.labels import LabelSpace
from nemo_lite.tasks.base import Scored, Task, Totals
from nemo_lite.tasks.build_loss import build_loss
from nemo_lite.tasks.dpo import DPOTask
from nemo_lite.tasks.kto import KTOTask
from nemo_lite.tasks.reward import RewardTask
from nemo_lite.tasks.seq_cls import ClassificationTask
from nemo_lite.tasks.sft import SFTTask

__all__ = ["Scored", "Task", "Totals", "build_prediction_task", "build_task"]


def build_task(settings: Settings, label_space: LabelSpace | None) -> Task:
    check_loss(settings)
    match settings.task.name:
        case "sft":
            return SFTTask()
        case "dpo":
            return DPOTask(build_loss(settings), settings.task.rpo_alpha)
        case "kto":
            return KTOTask(build_loss(settings))
        case "reward":
            return RewardTask(build_loss(settings))
        case "seq_cls":
            return _classification_task(build_loss(settings), label_space)


def build_prediction_task(name: Literal["reward", "seq_cls"], label_space: LabelSpace | None) -> Task:
    if name == "reward":
        return RewardTask(BradleyTerryLoss())
    return _classification_task(ClassificationLoss(), label_space)


def _classification_task(loss: nn.Module, label_space: LabelSpace | None) -> Task:
    if label_space is None or label_space.problem_type is None:
        raise ValueError("A classifier needs a label space with a problem type.")
    return ClassificationTask(loss, label_space.problem_type, label_space.names)
