import pytest

from nemo_lite.config.pointless import warn_of_pointless_settings
from tests.settings import settings_for


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("+trainer.min_steps=11", "trainer.min_steps=11 does not lengthen this run of 10 steps"),
        ("+trainer.min_epochs=3", "trainer.min_epochs=3 does not lengthen"),
        ("+trainer.num_sanity_val_steps=-2", "acts as 0"),
        ("data.pad_seq_length_to_mult=4096", "is far above the longest row of 64 tokens"),
        ("data.pad_seq_length_to_mult=256 data.padding_free=false", "is far above"),
        ("data.test=rows.jsonl", "nemo-lite evaluate"),
        ("+trainer.min_steps=10 +trainer.min_epochs=2 +trainer.num_sanity_val_steps=-1", None),
        ("data.pad_seq_length_to_mult=256 data.train=a data.test=b", None),
    ],
)
def test_a_pointless_setting_is_warned_of(command, said, capsys):
    warn_of_pointless_settings(settings_for(*command.split()), 10, steps_per_epoch=5, max_length=64)
    warnings = capsys.readouterr().err
    assert said in warnings if said else not warnings
