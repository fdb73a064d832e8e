"""Samples follow the model's distribution, narrowed as transformers narrows it."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nemo_lite.backends.torch_decoding import draw
from nemo_lite.config.schema import GenerateSettings
from nemo_lite.generation.sampling import sample, stream_key

pytestmark = pytest.mark.quick
DRAWS = 40_000
LOGITS = 3 * torch.randn(1, 12, generator=torch.Generator().manual_seed(0))


def assert_drawn_by(tokens, probabilities):
    shares = tokens.bincount(minlength=len(probabilities)) / len(tokens)
    assert ((shares - probabilities).abs() <= 4.5 * (probabilities / len(tokens)).sqrt()).all()


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 6, "top_p": 0.85}, [TopKLogitsWarper(6), TopPLogitsWarper(0.85)]),
    ],
)
def test_tokens_are_drawn_by_their_narrowed_probabilities(options, warpers):
    keys = torch.tensor([stream_key((0, row)) for row in range(200)]).T.repeat_interleave(DRAWS // 200, 1)
    settings, narrowed = GenerateSettings(temperature=2, **options), LOGITS / 2
    counts = torch.arange(DRAWS) % 200
    tokens, log_probs, entropies = sample(LOGITS.expand(DRAWS, -1), keys, counts, settings, draw)
    for warper in warpers:
        narrowed = warper(None, narrowed)
    assert_drawn_by(tokens, narrowed[0].softmax(0))
    torch.testing.assert_close(log_probs, (LOGITS[0] / 2).log_softmax(0)[tokens])
    torch.testing.assert_close(entropies[:1], torch.distributions.Categorical(logits=LOGITS / 2).entropy())


def test_a_replys_tokens_are_drawn_independently():
    keys = torch.tensor(stream_key((7,)))[:, None].expand(2, DRAWS)
    tokens, *_ = draw(LOGITS.expand(DRAWS, -1), None, keys, torch.arange(DRAWS), 4.0)
    single = (LOGITS[0] / 4).softmax(0)
    assert_drawn_by(12 * tokens[::2] + tokens[1::2], single.outer(single).flatten())
