"""Warnings for settings that do no good. They are no errors, because programs that pass them have run."""

from nemo_lite.config.schema import Settings
from nemo_lite.support import console

_LARGEST_DEFAULT_PACK = 8192


def warn_of_pointless_settings(
    settings: Settings, total_steps: int, steps_per_epoch: int, max_length: int
) -> None:
    """For a training run, once its length and its resolved `data.max_length` are known."""
    trainer, data = settings.trainer, settings.data
    for key, least, steps in (
        ("min_steps", trainer.min_steps, 1),
        ("min_epochs", trainer.min_epochs, steps_per_epoch),
    ):
        if least and least * steps > total_steps:
            console.warn(
                f"trainer.{key}={least} does not lengthen this run of {total_steps:,} steps: it only holds "
                "back an early stop. trainer.max_steps and trainer.max_epochs set the length."
            )
    if (sanity_steps := trainer.num_sanity_val_steps or 0) < -1:
        console.warn(
            f"trainer.num_sanity_val_steps={sanity_steps} acts as 0, so nothing is validated before the "
            "first step. -1 validates every row."
        )
    # Packed rows are rounded up together, so a multiple may sensibly be as long as a pack.
    pack = (data.micro_batch_size or 0) * max_length or data.micro_batch_tokens or _LARGEST_DEFAULT_PACK
    longest = max(max_length, pack) if data.padding_free else max_length
    if (multiple := data.pad_seq_length_to_mult or 0) > min(2 * longest, 16 * max_length):
        console.warn(
            f"data.pad_seq_length_to_mult={multiple} is far above the longest row of {max_length:,} tokens "
            "(data.max_length), so most of the work may be padding. Leave it null to follow the layout."
        )
    if data.test and not data.train:
        console.warn(
            "data.train is not set, so the model is trained on the bundled sample before data.test is "
            "scored. `nemo-lite evaluate` scores a model with no training."
        )
