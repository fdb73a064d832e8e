"""A private name that Lightning drops is noticed."""

import lightning
import pytest
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from nemo_lite.training.lightning_private import disable_sigterm_handling


def test_a_missing_target_is_not_quietly_created(monkeypatch):
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    monkeypatch.delattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor")
    with pytest.raises(AttributeError, match="_broadcast_sigterm_tensor"):
        disable_sigterm_handling(trainer)
