"""What a head's outputs stand for."""

from dataclasses import dataclass
from typing import Literal

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]


@dataclass(frozen=True)
class LabelSpace:
    """What a head's outputs mean. A reward head has one output and no problem type."""

    problem_type: ProblemType | None
    names: tuple[str, ...]
