"""Checks of the keys of a run that generates: for its rows, or only to score its replies."""

from nemo_lite.config.schema import GenerateSettings, Settings
from nemo_lite.config.task_specs import generation_default
from nemo_lite.support.errors import NemoLiteError

_FOR_EVALUATION = {"val_samples", "val_temperature"}
_ONLY_FOR_TRAINED_ROWS = {"temperature", "samples"}


def check_sampling(settings: Settings, has_functions: bool, trains: bool) -> None:
    """`has_functions` tells whether rewards were passed in Python."""
    task, generate, data = settings.task, settings.generate, settings.data
    has_rewards = has_functions or any(each is not None for each in settings.rewards.values())
    is_evaluated = not trains or data.has_validation or bool(data.test)
    changed = {
        key
        for key, value in generate.model_dump().items()
        if value != generation_default(key, task.name, settings.model.path, GenerateSettings())
    }
    unused = {"min_reward": "it picks the best of predict's samples"}
    if not (task.generates or has_rewards):
        reason = "the run generates nothing without rewards. A callback may pass it to module.generate"
        unused = dict.fromkeys(changed, reason) | unused
    if trains and not task.generates:
        reason = "validation takes generate.val_samples and generate.val_temperature"
        unused = dict.fromkeys(_ONLY_FOR_TRAINED_ROWS, reason) | unused
    if not is_evaluated:
        unused |= dict.fromkeys(_FOR_EVALUATION, "the run has no validation or test rows")
    for key in sorted(changed & unused.keys()):
        raise NemoLiteError(f"generate.{key} has no effect, as {unused[key]}.")
    is_grpo = trains and task.name == "grpo"
    conflicts = {
        f"rewards score replies, and task={task.name} trains a head.": has_rewards and task.spec.has_head,
        f"With task={task.name}, rewards score only the replies to validation and test rows. Set data.val, "
        "data.val_fraction or data.test, or train on the rewards with task=grpo.": (
            has_rewards and task.name != "grpo" and not is_evaluated
        ),
        "task=grpo compares the samples of a prompt, so it needs generate.samples of 2 or more, and "
        "generate.temperature above 0.": is_grpo and (generate.samples < 2 or not generate.temperature),
        "generate.val_samples needs sampling: set generate.val_temperature above 0.": (
            generate.val_samples > 1 and not generate.val_temperature
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise NemoLiteError(message)
