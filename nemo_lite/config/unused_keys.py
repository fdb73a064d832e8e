"""The commands share one config, and each refuses the keys that it would not read."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from nemo_lite.config.compose import load_config
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import Settings, TrainerSettings
from nemo_lite.support.errors import NemoLiteError

# An entry of these lists is a dotted key, or a whole section.
_READ_WITHOUT_TRAINING = {"accelerator", "devices", "num_nodes", "enable_progress_bar"}
_ONLY_FOR_TRAINING = [
    *("model.reset_head", "model.recompute", "model.router_aux_loss_coef"),
    *("model.freeze", "model.new_tokens"),
    *("data.train", "data.val", "data.val_fraction", "data.weights"),
    *("parallel.auto", "parallel.overlap_grad_reduce", "parallel.overlap_param_gather"),
    *("peft", "optim", "callbacks", "checkpoint", "sweep_metric", "logger._target_"),
    *(f"trainer.{key}" for key in TrainerSettings.model_fields if key not in _READ_WITHOUT_TRAINING),
]
_ONLY_FOR_A_LOSS = [
    *("task.rpo_alpha", "task.problem_type", "loss"),
    *("model.random_init", "model.reference", "data.train_on"),
    *("model.teacher", "model.teacher_quantize", "generate.val_samples", "generate.val_temperature"),
]
_NOT_FOR_GENERATION = [
    *("parallel.group_builder", "parallel.all_reduce", "data.shuffle", "data.num_workers"),
    *("data.padding_free", "data.share_prompt", "data.pad_seq_length_to_mult"),
]
_ONLY_FOR_ROWS = [
    *("data.test", "data.encoding", "data.columns", "data.max_length", "data.overlong"),
    *("data.sample_by", "data.max_rows", "data.max_left_out", "data.bad_rows"),
    *("rewards", "task.reward_timeout", "generate.min_reward"),
    *("data.global_batch_size", "data.micro_batch_tokens", "data.micro_batch_size"),
    *("generate.samples", "resume", "output_dir", "trainer.num_nodes"),
]


def check_for_training(settings: Settings) -> None:
    if settings.model.path and settings.data.test and not settings.data.train:
        raise NemoLiteError(
            "data.train is not set, so the model would be trained on the bundled sample before data.test is "
            "scored. `nemo-lite evaluate` scores a model with no training."
        )


def check_for_evaluation(settings: Settings) -> None:
    if not settings.data.test:
        raise NemoLiteError("Set data.test to the rows to evaluate on.")
    _refuse_delayed_scaling(settings)
    unused = [key for key in _ONLY_FOR_TRAINING if key != "trainer.limit_test_batches"]
    _refuse(settings, "evaluate only scores the rows", [*unused, "resume", "generate.min_reward"])
    _need_model(settings)


def check_for_prediction(settings: Settings) -> None:
    """These checks hold for any model. `check_for_scoring` or `check_for_generation` must follow."""
    _need_model(settings)
    _refuse_delayed_scaling(settings)
    if settings.data.overlong == "split":
        raise NemoLiteError("predict gives one result for each row, so it cannot take data.overlong=split.")
    if isinstance(settings.data.max_rows, list):
        raise NemoLiteError("A list in data.max_rows is for the sources of data.train. Give one number.")
    _refuse(settings, "predict does not train", _ONLY_FOR_TRAINING + _ONLY_FOR_A_LOSS)
    if not settings.data.test:
        raise NemoLiteError("Set data.test to the rows to predict.")


def check_for_scoring(settings: Settings) -> None:
    unused = ["resume", "generate", "rewards", "task.reward_timeout"]
    allowed = "generate.min_reward" if settings.data.columns.get("candidates") else ""
    _refuse(settings, "A model with a head scores the rows in one pass", unused, allowed)


def check_for_generation(settings: Settings) -> None:
    if settings.precision.name == "fp8":
        raise NemoLiteError("Replies are generated in precision=bf16 or fp32, and not in fp8.")
    if settings.task.name != "sft":  # The config says sft when no task is set.
        raise NemoLiteError(f"Replies do not depend on a task, so leave task={settings.task.name} out.")
    if settings.data.overlong == "truncate":
        raise NemoLiteError("Cutting a prompt would change its question. Use data.overlong=drop or error.")
    if settings.data.micro_batch_size:
        _refuse(settings, "data.micro_batch_size sets a batch of replies", ["data.global_batch_size"])
    _refuse(settings, "predict only generates", _NOT_FOR_GENERATION)


def check_without_rewards(settings: Settings, has_rewards: bool) -> None:
    if not has_rewards:
        _refuse(settings, "predict has no rewards", ["generate.min_reward", "task.reward_timeout"])


def check_for_chat(settings: Settings) -> None:
    unused = [*_ONLY_FOR_TRAINING, *_ONLY_FOR_A_LOSS, *_ONLY_FOR_ROWS, *_NOT_FOR_GENERATION]
    _refuse(settings, "chat only talks", unused)
    check_for_generation(settings)


def is_given(settings: Settings, key: str) -> bool:
    """Whether the dotted key differs from its default."""
    return dict(_by_key(settings))[key] != _defaults(settings.task.name, settings.model.path)[key]


def _need_model(settings: Settings) -> None:
    if settings.model.path is None:
        raise NemoLiteError("Set model.path to a model, such as the hf/ folder of a run.")


def _refuse_delayed_scaling(settings: Settings) -> None:
    if settings.precision.scaling == "delayed":
        raise NemoLiteError("precision.scaling=delayed takes its scales from training steps: use current.")


def _refuse(settings: Settings, reason: str, unused: Sequence[str], allowed: str = "") -> None:
    defaults = _defaults(settings.task.name, settings.model.path)
    changed = [
        key.removesuffix("._target_") if key.startswith("logger.") else key
        for key, value in _by_key(settings)
        if key in unused or key.partition(".")[0] in unused
        if key != allowed and value != defaults.get(key)
    ]
    if changed:
        raise NemoLiteError(f"{reason}, so it has no use for {', '.join(changed)}.")


@cache
def _defaults(task: str, model_path: str | None) -> dict[str, Any]:
    untouched = load_config([f"task={task}"])
    untouched.model.path = escaped(model_path)  # The default optim.lr depends on it.
    return dict(_by_key(parse(untouched)))


def _by_key(settings: Settings) -> Iterator[tuple[str, Any]]:
    for name, value in settings.model_dump().items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, value
