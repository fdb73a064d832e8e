"""A task says which per-sequence numbers its loss reads, reduces the loss, and computes the metrics."""

from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.loss_options import check_loss
from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import REWARD
from nemo_lite.losses import BradleyTerryLoss, ClassificationLoss
from nemo_lite.tasks.base import Scored, Task, Totals
from nemo_lite.tasks.distill import DistillTask
from nemo_lite.tasks.dpo import DPOTask
from nemo_lite.tasks.grpo import GRPOTask
from nemo_lite.tasks.kto import KTOTask
from nemo_lite.tasks.reward import RewardTask
from nemo_lite.tasks.seq_cls import ClassificationTask
from nemo_lite.tasks.sft import SFTTask

__all__ = ["Scored", "Task", "Totals", "build_prediction_task", "build_task"]

_CLASSES: list[type[Task]] = [
    SFTTask,
    DPOTask,
    KTOTask,
    RewardTask,
    ClassificationTask,
    GRPOTask,
    DistillTask,
]


def build_task(settings: Settings, label_space: LabelSpace | None) -> Task:
    check_loss(settings)
    return next(task for task in _CLASSES if task.spec.name == settings.task.name).build(
        settings, label_space
    )


def build_prediction_task(name: str, label_space: LabelSpace | None) -> Task:
    """The task of a model with a head, under its default loss."""
    if name == REWARD.name:
        return RewardTask(BradleyTerryLoss())
    return ClassificationTask(ClassificationLoss(), label_space)
