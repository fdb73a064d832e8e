"""The type and range of every key.

A new run's defaults live in `conf/`. A default here is for stored configs and checkpoints that lack the key,
so every key that is added needs one, and it must mean what the product did before the key existed.
"""

import os
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
)
from pydantic.fields import FieldInfo

from nemo_lite.config.labels import ProblemType
from nemo_lite.config.task_specs import TASKS, TaskSpec
from nemo_lite.support.errors import NemoLiteError

CONFIG_VERSION = 1


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _refuse_empty(value: Any) -> Any:
    if value == "":  # This is mostly a shell variable that was not set.
        raise ValueError("Input should be a name, or null")
    return value


def _count_or_share(value: Any) -> int | float:
    if type(value) in (int, float) and value >= 0 and (value <= 1 or value % 1 == 0):
        return value
    raise ValueError("Input should be a number of batches, or a share of at most 1.0")


def _steps_or_share(value: Any) -> int | float:
    """As in Lightning, 1 is one step and 1.0 is a whole epoch."""
    if isinstance(value, str):  # An environment variable gives text.
        value = float(value) if "." in value else int(value)
    if type(value) in (int, float) and value > 0 and (value <= 1 or value % 1 == 0):
        return value if value <= 1 else int(value)
    raise ValueError("Input should be a number of steps, or a share of an epoch of at most 1.0")


def _two_values(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("Input should be a list of two numbers, such as [0.9,0.999]")
    return value


def _registered_task(name: str) -> str:
    if name not in TASKS:
        raise ValueError(f"Input should be one of {', '.join(TASKS)}")
    return name


Name = Annotated[str, BeforeValidator(_refuse_empty)]
Number = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Whole = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0)]
Count = Annotated[Whole, Field(gt=0)]
Batches = Annotated[int | float, PlainValidator(_count_or_share)]
Interval = Annotated[int | float, PlainValidator(_steps_or_share, json_schema_input_type=int | float)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Axis = Literal["tp", "cp", "gtp", "dp", "pp"]
TaskName = Annotated[str, AfterValidator(_registered_task)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    def is_given(self, key: str) -> bool:
        """Whether the user set one of the keys that otherwise follow an adapter, even to its default."""
        return key in self.model_fields_set


class TaskSettings(Section):
    name: TaskName
    rpo_alpha: NonNegative | None = None
    problem_type: ProblemType | None = None
    reward_timeout: Positive = 600
    rollouts_every_n_steps: Count | None = 10
    # GRPO
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated: bool = False
    steps_per_generation: Count = 1
    sampler_correction: Annotated[Number, Field(ge=1)] | None = 2.0
    replay_routes: bool = True
    tools: Names = []
    environment: Name | None = None
    max_turns: Count | None = None
    # Distillation
    on_policy: Annotated[NonNegative, Field(le=1)] = 1.0

    @property
    def spec(self) -> TaskSpec:
        return TASKS[self.name] if self.on_policy == 1 else replace(TASKS[self.name], rows="answer")

    @property
    def generates(self) -> bool:
        """Whether the model writes answers for itself to train on."""
        return TASKS[self.name].rows == "prompt" and self.on_policy > 0


class ModelSettings(Section):
    path: Name | None
    revision: Name | None
    random_init: bool
    reset_head: bool
    trust_remote_code: bool
    backend: Literal["auto", "te", "torch", "transformers"]
    recompute: Annotated[
        Literal["none", "selective", "full", "auto"] | Whole, AfterValidator(lambda n: n or "none")
    ]
    quantize: Literal["nf4"] | None = None
    reference: Name | None = None
    teacher: Name | None = None
    teacher_quantize: Literal["nf4"] | None = None
    router_aux_loss_coef: NonNegative = 0.0
    freeze: Names = Field(default_factory=list)
    new_tokens: Names = Field(default_factory=list)

    def recomputed_layers(self, layers: int) -> int:
        """How many of a pipeline stage's `layers` keep only their input. They are its first ones."""
        count = layers if self.recompute == "full" else self.recompute
        return min(count, layers) if isinstance(count, int) else 0


class DataSettings(Section):
    train: Names | None
    val: Names | None
    test: Names | None
    val_fraction: Share | None
    encoding: str
    columns: dict[str, str | None]
    max_length: Count | None
    overlong: Literal["drop", "truncate", "error", "split"]
    max_left_out: Annotated[NonNegative, Field(le=1)] = 1.0
    bad_rows: Literal["error", "skip"] = "error"
    sample_by: Literal["line", "paragraph", "document"] = "line"
    weights: list[NonNegative] | None = None
    max_rows: Count | list[Count | None] | None = None
    chat_template: Name | None
    chat_template_kwargs: dict[str, Any]
    train_on: Literal["assistant", "last_turn"]
    num_workers: Count | None
    shuffle: bool
    global_batch_size: Count
    padding_free: bool
    share_prompt: bool
    micro_batch_tokens: Count | None
    micro_batch_size: Count | None
    pad_seq_length_to_mult: Count | None

    @property
    def held_out_share(self) -> float:
        if not self.train and not self.val and self.val_fraction is None:
            return 0.2  # A run on the bundled sample validates on a part of it.
        return self.val_fraction or 0.0

    @property
    def has_validation(self) -> bool:
        return bool(self.val or self.held_out_share)


class ParallelSettings(Section):
    auto: bool = False
    tp: Count
    cp: Count
    pp: Count
    gtp: Count
    vpp: Count = 1
    ep: Count = 1
    expert_tp: Count = 1
    sequence_parallel: bool | None
    order: Annotated[
        list[Axis], BeforeValidator(lambda value: value.split("-") if isinstance(value, str) else value)
    ]
    groups: dict[Axis, list[list[Whole]]]
    group_builder: Literal["grid"] | dict[str, Any]
    all_reduce: Literal["native", "custom"] | dict[str, Any]
    overlap_grad_reduce: bool
    overlap_param_gather: bool | None
    timeout_minutes: Annotated[Positive, Field(le=1e12)]

    @property
    def overlaps_gather(self) -> bool:
        return self.overlap_grad_reduce and self.overlap_param_gather is not False

    @property
    def timeout(self) -> timedelta:
        # gloo and NCCL count nanoseconds in 64 bits. Ten years are as good as no limit, and do not overflow.
        return min(timedelta(minutes=self.timeout_minutes), timedelta(days=3650))


class PrecisionSettings(Section):
    name: Literal["auto", "fp32", "bf16", "fp8"]
    scaling: Literal["current", "delayed", "blockwise"] | None = None


class OptimSettings(Section):
    lr: NonNegative
    betas: Annotated[tuple[Share, Share], BeforeValidator(_two_values)]
    eps: Positive
    weight_decay: NonNegative
    clip_grad: NonNegative | None
    schedule: Literal["cosine", "linear", "constant", "wsd"]
    warmup_steps: NonNegative
    decay_steps: Positive = 0.1
    min_lr_ratio: Annotated[NonNegative, Field(le=1)] = 0.0
    moments: Literal["fp32", "bf16"] = "fp32"
    offload: bool = False

    def state_bytes(self, weight_bytes: int) -> int:
        """For one trained value: Adam's two moments, and what its weight lacks of an fp32 master."""
        return (4 if self.moments == "bf16" else 8) + 4 - weight_bytes


class PeftSettings(Section):
    name: Literal["none", "lora"]
    rank: Count = 16
    alpha: Positive = 32
    targets: Names = Field(default_factory=list)
    modules_to_save: Names = Field(default_factory=list)

    @property
    def is_lora(self) -> bool:
        return self.name == "lora"


class TrainerSettings(Section):
    """The arguments of Lightning's `Trainer` that keep their meaning here."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: Literal["auto", -1] | Count | Annotated[list[Whole], Field(min_length=1)]
    num_nodes: Count
    max_steps: Literal[-1] | Count | None
    max_epochs: Count | None
    val_check_interval: Interval | None
    log_every_n_steps: Count
    enable_progress_bar: bool
    check_val_every_n_epoch: Count | None = None
    limit_val_batches: Batches | None = None
    limit_test_batches: Batches | None = None
    num_sanity_val_steps: Annotated[int, Field(ge=-1)] | None = None
    min_steps: Count | None = None
    min_epochs: Count | None = None
    max_time: str | dict[Literal["weeks", "days", "hours", "minutes", "seconds"], int] | None = None
    deterministic: bool | Literal["warn"] | None = None
    detect_anomaly: bool | None = None
    profiler: str | dict[str, Any] | None = None
    enable_model_summary: bool | None = None


class CheckpointSettings(Section):
    every_n_steps: Count | None
    every_n_epochs: Count | None = None
    every_minutes: Positive | None
    keep_last: Whole
    monitor: Name | None
    mode: Literal["auto", "min", "max"]
    background: bool
    weights_only: bool = False


NEEDS_SAMPLING = (
    "generate.top_p, .top_k, .min_p and .samples need sampling: set generate.temperature above 0."
)


class GenerateSettings(Section):
    max_new_tokens: Count = 256
    temperature: NonNegative = 0.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[NonNegative, Field(le=1)] = 0.0
    stop: list[Annotated[str, Field(min_length=1)]] = []
    samples: Count = 1
    min_reward: Number | None = None
    val_samples: Count = 1
    val_temperature: NonNegative = 0.0

    @property
    def has_idle_options(self) -> bool:
        narrows = self.top_p < 1 or self.top_k > 0 or self.min_p > 0
        return not self.temperature and (self.samples > 1 or (narrows and not self.val_temperature))

    @property
    def for_validation(self) -> "GenerateSettings":
        return self.model_copy(update={"samples": self.val_samples, "temperature": self.val_temperature})

    @classmethod
    def of(cls, options: dict[str, Any]) -> "GenerateSettings":
        """For options that a caller passes in Python."""
        if unused := options.keys() & {"min_reward", "val_samples", "val_temperature"}:
            raise NemoLiteError(f"generate.{min(unused)} has no effect on module.generate.")
        try:
            settings = cls(**options)
        except ValidationError as error:
            first = error.errors()[0]
            raise NemoLiteError(f"generate.{first['loc'][0]}: {first['msg']}.") from None
        if settings.has_idle_options:
            raise NemoLiteError(NEEDS_SAMPLING)
        return settings


class Settings(Section):
    config_version: Literal[1]
    task: TaskSettings
    loss: dict[str, Any]
    model: ModelSettings
    data: DataSettings
    parallel: ParallelSettings
    precision: PrecisionSettings
    optim: OptimSettings
    peft: PeftSettings
    trainer: TrainerSettings
    callbacks: dict[str, dict[str, Any] | None]
    rewards: dict[str, str | dict[str, Any] | None] = {}
    logger: dict[str, Any] | None
    checkpoint: CheckpointSettings
    generate: GenerateSettings = GenerateSettings()
    resume: Name | None
    seed: Annotated[Whole, Field(lt=2**32)]
    output_dir: Name | None
    cache_dir: Name | None
    sweep_metric: str | None

    @property
    def is_undecided(self) -> bool:
        """Whether the planner has yet to choose the layout or the recomputation."""
        return self.parallel.auto or self.model.recompute == "auto"

    @property
    def cache_path(self) -> Path:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nemo_lite"
        return Path(self.cache_dir or os.environ.get("NEMO_LITE_CACHE") or user_cache).expanduser()


def config_keys() -> dict[str, FieldInfo]:
    """Every key by its dotted name. An open map, such as `loss`, is one key."""
    keys: dict[str, FieldInfo] = {}
    for name, field in Settings.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, Section):
            keys |= {f"{name}.{key}": value for key, value in section.model_fields.items()}
        else:
            keys[name] = field
    return keys
