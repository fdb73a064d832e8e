"""Checkpoints and adapters store their model's fingerprint, so it may never change.

released_fingerprints.json holds a config of each family, and what version 0.1 made of it.
"""

import json
from pathlib import Path

import pytest

from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.fingerprint import differing_traits, fingerprint
from nemo_lite.hf.source import ModelSource
from tests.settings import settings_for

RELEASED = json.loads(Path(__file__).with_name("released_fingerprints.json").read_text())


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    settings = settings_for().model

    def open_source(family):
        folder = tmp_path_factory.mktemp(family)
        (folder / "config.json").write_text(json.dumps(RELEASED[family]["config"]))
        return ModelSource.open(settings.model_copy(update={"path": str(folder), "random_init": True}))

    return open_source


@pytest.mark.parametrize("family", RELEASED)
def test_the_fingerprint_is_the_released_one(source_of, family):
    source = source_of(family)
    assert fingerprint(source, describe_model(source), 0, None) == RELEASED[family]["fingerprint"]


def test_a_model_on_our_layers_can_be_compared_with_one_on_transformers(source_of):
    ours, theirs = (describe_model(source_of(family)) for family in ("llama", "olmo2"))
    assert not ours.fallback_reason and "model_type 'olmo2'" in theirs.fallback_reason
    for pair in (ours, theirs), (theirs, ours):
        assert differing_traits(*pair)[:2] == ["model_type", "layers"]
