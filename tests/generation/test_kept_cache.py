"""A chat reads each token about once, and replies as it would with the whole conversation read anew."""

from unittest import mock

import pytest
import torch

from nemo_lite.commands.inference import kept_cache
from nemo_lite.commands.inference.replier import Replier
from nemo_lite.generation.requests import Decoding, Request, all_replies
from nemo_lite.generation.scheduler import Scheduler
from nemo_lite.hf.source import ModelSource
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from tests.generation.checks import SMALL, load_reference, own_layers, reference_log_probs
from tests.models import FAMILIES, make_model
from tests.settings import settings_for

HISTORY = [(7 * place + place // 9) % 250 for place in range(400)]
# Each prompt ends in tokens that the next does not have. The last is that of a new conversation.
PROMPTS = [[*HISTORY[:length], 1, 2, 3] for length in (*range(2, 400, 33), 40)]


def converse(folder, monkeypatch, interrupted_turn=None):
    """Each prompt with its reply, and how many tokens only filled the cache."""
    settings = settings_for(f"model.path={folder}", "trainer.accelerator=cpu")
    replier = Replier.place(settings, ModelSource.open(settings.model), Hardware.resolve(settings))
    turns, read, record = [], [], Scheduler.record

    def counting(scheduler, work, result):
        read.extend(piece.count for piece in work.pieces if not work.steps)
        return record(scheduler, work, result)

    def talk():
        with kept_cache.keeping_cache(replier.loaded()) as generator:
            for turn, prompt in enumerate(PROMPTS):
                watch = mock.Mock(side_effect=KeyboardInterrupt if turn == interrupted_turn else None)
                try:
                    (reply,) = all_replies(
                        generator, [Request(prompt, 5, (turn,))], Decoding(settings.generate, watch=watch)
                    )
                except KeyboardInterrupt:
                    continue
                assert watch.call_count == len(reply.tokens) == 5
                turns.append((prompt, reply))

    monkeypatch.setattr(Scheduler, "record", counting)
    monkeypatch.setitem(own_layers.PACES, "cpu", SMALL)
    run_on_ranks(talk, replier.hardware, settings.parallel.timeout)
    reference = load_reference(folder)
    for prompt, reply in turns:
        expected = reference_log_probs(reference, prompt, {"token_ids": reply.tokens}, 1).max(1)
        assert reply.tokens == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor(reply.log_probs), expected.values, atol=1e-5, rtol=0)
    return len(turns), sum(read)


@pytest.mark.parametrize(
    "family", ["gemma3_text", "qwen3_5_text"]
)  # These have windows, and recurrent states.
def test_a_turn_reads_only_what_is_new(tmp_path, monkeypatch, family):
    turns, read = converse(make_model(tmp_path / "model", **FAMILIES[family]), monkeypatch)
    assert turns == 14 and read < 400 + 43 + 14 * 16 < sum(map(len, PROMPTS)) / 4


def test_a_chat_goes_on_after_ctrl_c_and_when_it_outgrows_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_cache, "_LEAST_ROOM", 0)
    # A token takes 512 bytes, so this holds the longest prompt, but not twice as much.
    monkeypatch.setattr(own_layers, "free_bytes", lambda *_: 600 * 512.0)
    assert converse(make_model(tmp_path / "model"), monkeypatch, interrupted_turn=4)[0] == 13
