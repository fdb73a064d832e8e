"""Turn a `DictConfig` into checked `Settings`. Nothing here imports torch, so a mistake is told at once."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from pydantic import ValidationError

from nemo_lite.config.conf_folder import ONE_CHOICE_GROUPS, packaged
from nemo_lite.config.loss_options import check_loss
from nemo_lite.config.messages import plain_config_errors, unknown_key_message, validation_message
from nemo_lite.config.migrate import old_meaning
from nemo_lite.config.schema import CONFIG_VERSION, NEEDS_SAMPLING, CheckpointSettings, Settings
from nemo_lite.config.task_specs import REWARD_METRICS
from nemo_lite.support.errors import NemoLiteError


def parse(config: DictConfig) -> Settings:
    with plain_config_errors():
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    version = values.get("config_version")
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise NemoLiteError(f"This config has config_version {version}: it needs a newer nemo_lite.")
    for group in ONE_CHOICE_GROUPS:
        if isinstance(values.get(group), str):
            raise NemoLiteError(
                f"{group}={values[group]} picks a config group, but a saved config has no groups. "
                f"Override its values ({group}.KEY=...), or start from the packaged config."
            )
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise NemoLiteError(validation_message(error)) from None
    _refuse_ignored_options(settings)
    _check_validation_keys(settings)
    if not _has_own_callback(settings):
        _check_metric(settings, "sweep_metric", settings.sweep_metric)
    check_loss(settings)
    _mark_keys_not_given(config, settings)
    return settings


def _mark_keys_not_given(config: DictConfig, settings: Settings) -> None:
    """Let `Section.is_given` tell which keys the user left alone. A stored adapter may fill those in."""
    written: Any = OmegaConf.to_container(config)
    for group in "model", "peft", "data", "generate":
        keys = [
            key
            for key, value in written[group].items()
            if str(value).startswith(
                ("${oc.select:adapter.", "${oc.select:unset.", "${nemo_lite.default_generate")
            )
        ]
        getattr(settings, group).model_fields_set.difference_update(keys)


def _refuse_ignored_options(settings: Settings) -> None:
    for group in ("task", "precision", "peft"):
        section = getattr(settings, group)
        if foreign := section.model_fields_set - set(packaged(f"{group}/{section.name}")):
            raise NemoLiteError(unknown_key_message(f"{group}.{min(foreign)}"))

    task, data, model, parallel = settings.task.name, settings.data, settings.model, settings.parallel
    checkpoint, trainer, optim = settings.checkpoint, settings.trainer, settings.optim
    spec = settings.task.spec
    # This maps each message to whether it applies.
    conflicts = {
        "resume=auto needs an explicit output_dir to look in.": (
            settings.resume == "auto" and settings.output_dir is None
        ),
        f"data.train_on has no effect on task={task}.": (
            data.train_on != "assistant" and spec.rows != "answer"
        ),
        f"data.share_prompt has no effect on task={task}, whose rows share no prompt.": (
            not data.share_prompt and not spec.has_pairs and not settings.task.generates
        ),
        f"model.reset_head has no effect on task={task}, which has no head.": (
            model.reset_head and not spec.has_head
        ),
        f"model.reference has no effect on task={task}, which has no reference model.": (
            model.reference is not None and task not in ("dpo", "kto", "grpo")
        ),
        "model.teacher and model.teacher_quantize are for task=distill.": (
            task != "distill" and bool(model.teacher or model.teacher_quantize)
        ),
        "task=distill needs model.teacher: a model with the student's tokenizer.": (
            task == "distill" and model.path is not None and model.teacher is None
        ),
        "model.revision needs a hub id in model.path.": model.revision is not None and model.path is None,
        "Set data.val or data.val_fraction, not both.": bool(data.val and data.val_fraction),
        "Set data.micro_batch_tokens or data.micro_batch_size, not both.": bool(
            data.micro_batch_tokens and data.micro_batch_size
        ),
        "task=kto needs data.global_batch_size of 2 or more: its KL term joins each row to another.": (
            spec.rows == "judged" and data.global_batch_size == 1
        ),
        "optim.warmup_steps is a whole number of steps, or a share below 1.": (
            optim.warmup_steps > 1 and optim.warmup_steps % 1 != 0
        ),
        "optim.decay_steps is a whole number of steps, or a share below 1.": (
            optim.decay_steps > 1 and optim.decay_steps % 1 != 0
        ),
        "optim.decay_steps has no effect without optim.schedule=wsd.": (
            optim.decay_steps != old_meaning("optim.decay_steps") and optim.schedule != "wsd"
        ),
        "optim.min_lr_ratio has no effect with optim.schedule=constant, which never decays.": (
            optim.min_lr_ratio > 0 and optim.schedule == "constant"
        ),
        "parallel.sequence_parallel=true needs parallel.tp above 1.": (
            bool(parallel.sequence_parallel) and parallel.tp == 1
        ),
        "parallel.all_reduce serves the TP group, so it needs parallel.tp above 1.": (
            parallel.all_reduce != "native" and parallel.tp == 1
        ),
        "parallel.overlap_param_gather needs parallel.overlap_grad_reduce=true.": (
            bool(parallel.overlap_param_gather) and not parallel.overlap_grad_reduce
        ),
        f"precision=fp8 needs Transformer Engine's layers, not model.backend={model.backend}.": (
            settings.precision.name == "fp8" and model.backend in ("torch", "transformers")
        ),
        "model.quantize does not work with precision=fp8: use precision=bf16.": (
            model.quantize is not None and settings.precision.name == "fp8"
        ),
        "checkpoint.keep_last=0 writes no checkpoint, so the other checkpoint.* keys have no effect.": (
            checkpoint.keep_last == 0 and _asks_for_saves(checkpoint)
        ),
        NEEDS_SAMPLING: settings.generate.has_idle_options,
        "checkpoint.mode needs checkpoint.monitor.": checkpoint.mode != "auto" and not checkpoint.monitor,
        "trainer.limit_test_batches needs data.test.": bool(trainer.limit_test_batches and not data.test),
        "Set trainer.val_check_interval or trainer.check_val_every_n_epoch, not both.": bool(
            trainer.val_check_interval and trainer.check_val_every_n_epoch
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise NemoLiteError(message)


def _asks_for_saves(checkpoint: CheckpointSettings) -> bool:
    default_minutes = packaged("config")["checkpoint"]["every_minutes"]
    is_timed = checkpoint.every_minutes not in (None, default_minutes)
    is_counted = checkpoint.every_n_steps or checkpoint.every_n_epochs
    return bool(
        checkpoint.monitor or is_counted or is_timed or checkpoint.background or checkpoint.weights_only
    )


def _check_validation_keys(settings: Settings) -> None:
    trainer = settings.trainer
    keys = {
        "checkpoint.monitor": settings.checkpoint.monitor,
        "trainer.val_check_interval": trainer.val_check_interval,
        "trainer.check_val_every_n_epoch": trainer.check_val_every_n_epoch,
        "trainer.limit_val_batches": trainer.limit_val_batches,
    }
    for name, part in settings.callbacks.items():  # Lightning would skip these without a word.
        if (monitor := str((part or {}).get("monitor"))).startswith("val_"):
            keys[f"callbacks.{name}.monitor={monitor}"] = monitor
    for key, value in keys.items():
        if value and not settings.data.has_validation:
            raise NemoLiteError(f"{key} needs validation rows: set data.val or data.val_fraction.")
        if value and trainer.limit_val_batches == 0:
            raise NemoLiteError(f"{key} has no effect, as trainer.limit_val_batches=0 turns validation off.")


def check_monitors(settings: Settings) -> None:
    """Refuse a monitor that names no metric of the run."""
    if _has_own_callback(settings):
        return
    for name, part in settings.callbacks.items():
        if part and not str(part.get("monitor")).startswith(("lr-", "epoch")):  # Lightning logs these.
            _check_metric(settings, f"callbacks.{name}.monitor", part.get("monitor"))


def _has_own_callback(settings: Settings) -> bool:
    """A user's own callback may log a metric of any name."""
    targets = (str(part.get("_target_")) for part in settings.callbacks.values() if part)
    return not all(target.startswith("lightning.") for target in targets)


def _check_metric(settings: Settings, key: str, metric: str | None) -> None:
    splits = {"": True, "val_": settings.data.has_validation, "test_": settings.data.test}
    prefixes = [prefix for prefix, is_present in splits.items() if is_present]
    names = [prefix + name for prefix in prefixes for name in ("loss", *settings.task.spec.metrics)]
    if settings.task.name == "grpo":  # Its validation only generates and scores.
        names = [name for name in names if name in ("loss", "kl") or name.endswith("reward")]
        names += ["rewards", "reward_std", "frac_reward_zero_std", "entropy"]
    # Rewards may also be passed in Python, which the config does not tell.
    has_replies = [] if settings.task.spec.has_head else prefixes[1:]
    names += [prefix + name for prefix in has_replies for name in (*REWARD_METRICS, "completions")]
    names += ["step", "grad_norm", "lr", "tokens_per_s", "expert_imbalance"]
    if settings.model.router_aux_loss_coef:
        names.append("router_aux_loss")
    # A split with several sources has each metric for each of them too, as in val_loss/SOURCE.
    if metric is not None and str(metric).partition("/")[0] not in names:
        raise NemoLiteError(
            f"{key}={metric} is not a metric of this run. It has: {', '.join(dict.fromkeys(names))}."
        )
