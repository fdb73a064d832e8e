"""Long texts: pieces, the share of tokens that is lost, and tokenizing in windows."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from nemo_lite.data.candidates import prepare_candidates
from nemo_lite.data.tokens import tokenizer, windows
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import BOS, DAY, EOS


def test_split_makes_every_token_but_the_first_a_target_once(project):
    texts = ["abcdefghijklmnopqrstuvwxyz"[:length] for length in range(1, 20)]
    data = project.prepare([{"text": text} for text in texts], max_length=6, overlong="split")
    assert data.warnings == [] and data.train.lengths.max() == 6
    for row, text in enumerate(texts):
        pieces = [data.train[index].sequences[0] for index in np.flatnonzero(data.train.source_rows == row)]
        whole = [BOS, *text.encode(), EOS]
        assert [piece.tokens.tolist() for piece in pieces] == [
            whole[start : start + 6] for start in range(0, len(whole) - 1, 5)
        ]
        assert np.concatenate([piece.tokens[piece.is_target] for piece in pieces]).tolist() == whole[1:]


def test_the_pieces_of_a_text_stay_on_one_side_of_the_validation_split(project):
    rows = [{"text": str(digit) * 30} for digit in range(4)]
    data = project.prepare(rows, max_length=8, overlong="split", val_fraction=0.25)
    assert len(set(data.val.source_rows)) == 1 and set(data.val.source_rows).isdisjoint(
        data.train.source_rows
    )


def test_warnings_give_the_share_of_tokens_and_a_remedy(project):
    rows = [{"text": "a" * 8}, {"text": "a" * 88}]
    [dropped] = project.prepare(rows, max_length=10).warnings
    [cut] = project.prepare(rows, max_length=10, overlong="truncate").warnings
    assert "90.0% of all tokens" in dropped and "80.0% of all tokens" in cut
    assert "data.overlong=split" in dropped and "data.overlong=split" in cut
    answer = {"prompt": "a" * 20, "completion": "b"}
    [warning] = project.prepare([*rows, answer], max_length=10, overlong="split").warnings
    assert "1 of 3 rows left out" in warning and "overlong=split" not in warning


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("dpo", {"overlong": "split"}, "cuts the text rows of SFT"),
        ("sft", {"overlong": "split", "max_length": 1}, "at least 2"),
        ("sft", {"sample_by": "paragraph"}, r"no source is a \.txt file"),
        ("sft", {"max_rows": [1, 2]}, "lists 2 caps"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(project, task, options, message):
    with pytest.raises(NemoLiteError, match=message):
        project.prepare([{"text": "a"}], task, **options)


def test_candidates_refuse_such_options_too_and_get_a_finite_length(project):
    def prepare(**options):
        rows = [{"prompt": "Q", "samples": ["A", "BC"]}]
        settings = project.settings(test=rows, columns={"candidates": "samples"}, **options)
        return prepare_candidates(settings, project.source, DAY, project.folder)

    config = {"model_type": "mamba", "vocab_size": 300, "architectures": ["MambaForSequenceClassification"]}
    (project.model(head=["LABEL_0"]) / "config.json").write_text(json.dumps(config))
    with pytest.raises(NemoLiteError, match="cuts the text rows of SFT"):
        prepare(overlong="split")
    with pytest.raises(NemoLiteError, match=r"no source is a \.txt file"):
        prepare(sample_by="paragraph")
    assert prepare().scored.max_length == 2 + 5  # The prompt with its BOS, and the longest sequence.


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
def test_windows_give_the_tokens_of_the_whole_text(monkeypatch, splitter):
    words = ["the", " the", " lake", "深い", "🙂", "\n\n", "   ", "12345", "é", "x" * 40, "<eos>"]
    text = "".join(random.Random(0).choices(words, k=5000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=70, special_tokens=["<eos>"], max_token_length=8, show_progress=False
    )
    backend.train_from_iterator([text], trainer)
    monkeypatch.setattr(windows, "WINDOW", 1000)
    monkeypatch.setattr(windows, "MARGIN", 100)
    whole, tokens = backend.encode(text), np.concatenate(list(windows.encode_in_windows(backend, text)))
    assert tokens[:, 0].tolist() == whole.ids
    assert list(map(tuple, tokens[:, 1:].tolist())) == whole.offsets


def test_a_long_row_of_any_form_is_never_tokenized_at_once(project, monkeypatch):
    long = "lake " * 100
    rows = [{"text": long}, {"prompt": long, "completion": "b"}, {"query": long, "response": long}]
    project.model()
    expected = project.prepare(rows).train.fingerprint
    for module in tokenizer, windows:
        monkeypatch.setattr(module, "WINDOW", 200)
    monkeypatch.setattr(windows, "MARGIN", 30)
    lengths = []
    monkeypatch.setattr(
        tokenizer,
        "encode_in_windows",
        lambda backend, text: lengths.append(len(text)) or windows.encode_in_windows(backend, text),
    )
    assert project.prepare(rows, max_length=4000).train.fingerprint == expected
    assert len(lengths) == 4
