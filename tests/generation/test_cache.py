"""A small cache changes no reply, and the work and the memory are no more than they must be."""

from unittest import mock

import numpy as np
import pytest

from nemo_lite import NemoLiteError
from nemo_lite.config.schema import GenerateSettings
from nemo_lite.families.layers import Attention, Rope, Scores
from nemo_lite.generation.pages import CacheSize
from nemo_lite.generation.requests import Decoding, Request
from nemo_lite.generation.scheduler import Result, Scheduler
from tests.generation.checks import (
    SMALL,
    Generate,
    assert_equals_transformers,
    generated,
    own_layers,
    token_ids,
)
from tests.models import FAMILIES, make_model

FULL, WINDOWED = (Attention(2, 1, 8, Rope(()), Scores(window=window)) for window in (None, 10))


def schedule(requests, room):
    """Every token that was drawn is 1. It returns the replies, and how many tokens only filled the cache."""
    size = CacheSize.fit(requests, SMALL, {FULL: 1, WINDOWED: 1}, 0, room, None)
    scheduler = Scheduler(dict(enumerate(requests)), Decoding(GenerateSettings()), size, SMALL)
    replies, read = {}, 0
    while not scheduler.is_done:
        work = scheduler.next_work()
        read += 0 if work.steps else sum(piece.count for piece in work.pieces)
        drawn = [[[1] * work.steps] * 3] * len(work.pieces)
        replies |= scheduler.record(work, Result(drawn))
    return replies, read


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(6))
def test_every_request_ends_and_a_prompt_is_read_once_if_there_is_room(seed):
    rng = np.random.default_rng(seed)
    prompts = [[row] * rng.integers(1, 60) for row in range(12)]
    requests = [Request(prompt, int(rng.integers(1, 60)), (0,)) for prompt in prompts for _ in range(3)]
    (replies, read), (crowded, read_again) = schedule(requests, 1e9), schedule(requests, 230)
    assert [len(replies[index].tokens) for index in range(36)] == [each.max_new_tokens for each in requests]
    assert crowded == replies
    assert read == sum(len(prompt) - 1 for prompt in prompts) < read_again


def test_a_windows_cache_does_not_grow_with_the_length():
    short, long = (
        CacheSize.fit(
            [Request([0] * length, length, (0,))], SMALL, {FULL: 1, WINDOWED: 1}, 0, 1e9, None
        ).pages
        for length in (100, 10_000)
    )
    assert long[WINDOWED] == short[WINDOWED] < short[FULL] < long[FULL]


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(NemoLiteError, match="The longest prompt and its reply need"):
        schedule([Request([0] * 100, 100, (0,))], 200)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_replies_that_are_pushed_out_of_the_cache_do_not_change(tmp_path, family):
    again, record, fit = [], Scheduler.record, CacheSize.fit

    def watched(scheduler, work, *drawn):
        again.extend(piece for piece in work.pieces if piece.sample and not work.steps)
        return record(scheduler, work, *drawn)

    class Crowded(Generate):
        def on_train_batch_end(self, *arguments):
            with (
                mock.patch.object(Scheduler, "record", watched),
                mock.patch.object(own_layers.CacheSize, "fit", lambda *given: fit(*given[:-1], 1)),
            ):
                super().on_train_batch_end(*arguments)

    model = make_model(tmp_path / "model", **FAMILIES[family])
    results, exported = generated(tmp_path / "crowded", model, callback=Crowded)
    assert again and token_ids(results) == token_ids(generated(tmp_path / "roomy", model)[0])
    assert_equals_transformers(results, exported)


@pytest.mark.parametrize(
    ("prompts", "options", "said"),
    [("Hi", {}, "a list of prompts"), ([[]], {}, "Prompt 0"), (["Hi"], {"beams": 2}, "generate.beams")],
)
def test_a_callbacks_mistake_gets_one_message(tmp_path, prompts, options, said):
    with pytest.raises(NemoLiteError, match=said):
        generated(tmp_path, make_model(tmp_path / "model"), calls=[options], prompts=prompts)
