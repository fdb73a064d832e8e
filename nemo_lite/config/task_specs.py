"""Each task's one description. It needs no torch, so the config and the data are checked against it at once.

The task's maths is a class in `nemo_lite.tasks`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Direction = Literal["min", "max"]
# What a task reads from a row: answers to imitate, a chosen and a rejected answer, one answer that is
# judged as good or bad, a text with a label, or a prompt that the model answers itself.
RowKind = Literal["answer", "pair", "judged", "labelled", "prompt"]


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    name: str
    rows: RowKind
    has_head: bool = False  # Otherwise the task reads log-probabilities from the language head.
    losses: tuple[str, ...]  # These are files of conf/loss. The default one comes first.
    # Every metric but the loss, and whether lower or higher is better. The main one comes first.
    metrics: Mapping[str, Direction]
    learning_rate: float
    lora_learning_rate: float
    sample: str  # The bundled rows that a run without data.train uses.
    generation: Mapping[str, Any] = field(default_factory=dict)  # Its own defaults for `generate.*`.

    @property
    def has_pairs(self) -> bool:
        return self.rows == "pair"

    def direction(self, metric: str) -> Direction | None:
        """None if the metric, which may start with `val_` or `test_`, is not one of this task's."""
        name = metric.removeprefix("val_").removeprefix("test_").partition("/")[0]
        return "min" if name == "loss" else (REWARD_METRICS | dict(self.metrics)).get(name)


# Any task has these in validation and test, if it is given rewards.
REWARD_METRICS: dict[str, Direction] = {"reward": "max", "rewards": "max", "pass_at_k": "max"}
_TINY_MODEL_REPLY = 16  # Random weights hardly ever write an end token.
_REWARDS: dict[str, Direction] = {
    "accuracy": "max",
    "reward_chosen": "max",
    "reward_rejected": "min",
    "reward_margin": "max",
}
SFT = TaskSpec(
    name="sft",
    rows="answer",
    losses=("nll", "dft"),
    metrics={"token_accuracy": "max", "perplexity": "min"},
    learning_rate=2e-5,
    lora_learning_rate=2e-4,
    sample="sft.jsonl",
)
DPO = TaskSpec(
    name="dpo",
    rows="pair",
    losses=(
        *("sigmoid", "apo_down", "apo_zero", "bco_pair", "discopop", "exo_pair", "hinge", "ipo", "mix"),
        *("nca_pair", "orpo", "robust", "sigmoid_norm", "simpo", "sppo_hard", "udpo"),
    ),
    metrics=_REWARDS | {"log_prob_chosen": "max", "log_prob_rejected": "min", "nll_chosen": "min"},
    learning_rate=1e-6,
    lora_learning_rate=1e-5,
    sample="pairs.jsonl",
)
KTO = TaskSpec(
    name="kto",
    rows="judged",
    losses=("kto", "apo_zero_unpaired"),
    metrics=_REWARDS | {"kl": "min"},
    learning_rate=1e-6,
    lora_learning_rate=1e-5,
    sample="kto.jsonl",
)
REWARD = TaskSpec(
    name="reward",
    rows="pair",
    has_head=True,
    losses=("bradley_terry",),
    metrics=_REWARDS,
    learning_rate=1e-5,
    lora_learning_rate=1e-4,
    sample="pairs.jsonl",
)
SEQ_CLS = TaskSpec(
    name="seq_cls",
    rows="labelled",
    has_head=True,
    losses=("classification",),
    metrics={"accuracy": "max", "f1": "max", "f1_micro": "max", "mse": "min", "mae": "min", "pearson": "max"},
    learning_rate=5e-5,
    lora_learning_rate=3e-4,
    sample="seq_cls.jsonl",
)
GRPO = TaskSpec(
    name="grpo",
    rows="prompt",
    losses=("dapo", "cispo", "dr_grpo", "grpo", "gspo", "sapo"),
    metrics={"reward": "max", "kl": "min"},
    learning_rate=1e-6,
    lora_learning_rate=1e-5,
    sample="prompts.jsonl",
    generation={"samples": 8, "temperature": 1.0, "max_new_tokens": 512},
)
DISTILL = TaskSpec(
    name="distill",
    rows="prompt",  # With task.on_policy below 1, the rows need answers.
    losses=("jsd",),
    metrics={"agreement": "max", "divergence": "min"},
    learning_rate=SFT.learning_rate,
    lora_learning_rate=SFT.lora_learning_rate,
    sample="sft.jsonl",
    generation={"temperature": 1.0, "max_new_tokens": 512},
)
TASKS = {spec.name: spec for spec in (SFT, DPO, KTO, REWARD, SEQ_CLS, GRPO, DISTILL)}


def generation_default(key: str, task: str, model_path: str | None, usual: Any) -> Any:
    """`usual` has the defaults of the tasks that set none."""
    own = TASKS[task].generation if task in TASKS else {}
    if key == "max_new_tokens" and own and model_path is None:
        return _TINY_MODEL_REPLY
    return own.get(key, getattr(usual, key))
