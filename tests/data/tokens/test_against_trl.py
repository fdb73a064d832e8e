"""Token ids and answer boundaries against TRL's own data preparation, with SmolLM2's tokenizer."""

import functools
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import trl

from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import load_tokenizer
from tests.data.tokens.helpers import SMOLLM2, assistant, trl_template, user
from tests.settings import settings_for

PLAIN = [("Colour: ", "blue", "7"), ("The sky is", " blue.", ""), ("Line\n", "\n\nnaïve 猫", "x<|im_end|>")]
CHAT = [
    ([user("Colour?")], [assistant("Blue. ")], [assistant("")]),
    ([user("Hi"), assistant("Hello"), user("Bye")], [assistant("Goodbye 猫")], [assistant("Good night")]),
]


@functools.cache
def smollm2():
    source = ModelSource.open(settings_for(f"model.path={SMOLLM2}").model)
    return source.folder, load_tokenizer(source)


@pytest.fixture(autouse=True)
def tokenizer(project, monkeypatch):
    folder, tokenizer = smollm2()
    project.model_path = str(folder)
    monkeypatch.setattr("nemo_lite.data.tokens.tokenizer.load_tokenizer", lambda _: tokenizer)  # loads once
    return tokenizer


def prepared_by(trainer, rows, tokenizer, *more, template=None):
    # Hashing the tokenizer for the cache of `datasets` would take most of the test's time.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.arrow_dataset, "update_fingerprint", lambda *_: "unused")
        fields = {"_tokenizer": tokenizer, "calculate_KL": False, "completion_only_loss": True}
        options = {"dataset_num_proc": None, "max_length": None, "dataset_text_field": "text"}
        options |= {
            "assistant_only_loss": bool(template),
            "use_liger_kernel": False,
            "shuffle_dataset": False,
        }
        return trainer._prepare_dataset(
            SimpleNamespace(chat_template=template, **fields),
            datasets.Dataset.from_list(rows),
            tokenizer,
            SimpleNamespace(**options),
            *more,
            "eval",
        )


def labels(sequence):
    return [token if on else -100 for token, on in zip(sequence.tokens, sequence.is_target, strict=True)]


def test_a_space_that_merges_into_the_answer_is_trained(project):
    example = project.prepare([{"prompt": "Colour: ", "completion": "blue"}]).train[0]
    assert project.targets(example) == [" blue<|im_end|>"]


def through_the_end(ids, targets, tokenizer):
    """TRL also trains the newline after a turn's end token, which a model never writes."""
    return [*targets[:-1], -100] if ids[-2:] == [tokenizer.eos_token_id, 198] else targets


def test_a_chats_prompt_keeps_its_tokens_where_the_answer_would_merge_into_them(project, tokenizer):
    messages = [user("Colour?"), assistant("\n\nBlue."), user("Sure?"), assistant("Yes.")]
    examples = project.prepare([{"messages": messages}]).train
    for example, index in zip(examples, (1, 3), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"]
        reply = tokenizer(messages[index]["content"] + tokenizer.eos_token).input_ids
        [sequence] = example.sequences
        assert sequence.tokens[: len(prompt + reply)].tolist() == prompt + reply
        assert np.flatnonzero(sequence.is_target).tolist() == list(range(len(prompt), len(prompt + reply)))


@pytest.mark.parametrize("triples", [PLAIN, CHAT], ids=["plain", "chat"])
def test_prompts_and_answers(project, tokenizer, triples):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer, _ in triples]
    theirs = prepared_by(trl.SFTTrainer, rows, tokenizer, False, None)
    for example, row in zip(project.prepare(rows).train, theirs, strict=True):
        assert example.sequences[0].tokens.tolist() == row["input_ids"]
        assert labels(example.sequences[0]) == through_the_end(row["input_ids"], row["labels"], tokenizer)

    rows = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in triples]
    theirs = prepared_by(trl.DPOTrainer, rows, tokenizer)
    for example, row in zip(project.prepare(rows, "dpo").train, theirs, strict=True):
        for sequence, side in zip(example.sequences, ("chosen_ids", "rejected_ids"), strict=True):
            assert sequence.tokens[: example.prompt_length].tolist() == row["prompt_ids"]
            assert labels(sequence) == [-100] * example.prompt_length + through_the_end(
                row[side], row[side], tokenizer
            )

    theirs = prepared_by(trl.KTOTrainer, rows, tokenizer)
    for example, row in zip(project.prepare(rows, "kto").train, theirs, strict=True):
        assert example.sequences[0].tokens.tolist() == row["prompt_ids"] + row["completion_ids"]
        assert (example.prompt_length, example.label[0]) == (len(row["prompt_ids"]), row["label"])

    theirs = prepared_by(trl.RewardTrainer, rows, tokenizer)
    for example, row in zip(project.prepare(rows, "reward").train, theirs, strict=True):
        assert [s.tokens.tolist() for s in example.sequences] == [row["chosen_ids"], row["rejected_ids"]]


def test_messages_differ_only_in_the_newline_after_a_turn(project, tokenizer):
    rows = [{"messages": prompt + answer} for prompt, answer, _ in CHAT]
    theirs = prepared_by(
        trl.SFTTrainer, rows, tokenizer, False, None, template=trl_template("smollm2_training")
    )
    for example, row in zip(project.prepare(rows).train, theirs, strict=True):
        ids = row["input_ids"]
        after_end = [False] + [token == tokenizer.eos_token_id for token in ids[:-1]]
        expected = [-100 if skip else label for skip, label in zip(after_end, row["labels"], strict=True)]
        assert example.sequences[0].tokens.tolist() == ids and labels(example.sequences[0]) == expected


def test_a_head_gets_a_pad_token_other_than_eos(project, tokenizer):
    assert tokenizer.pad_token == tokenizer.eos_token
    rows = [{"text": "Hello there", "label": 0}, {"text": "Bye", "label": 1}]
    data = project.prepare(rows, "seq_cls")
    assert data.train[0].sequences[0].tokens.tolist() == tokenizer("Hello there")["input_ids"]
    assert (data.tokenizer_changes.pad_token, data.tokenizer_changes.pad_token_id) == ("<|endoftext|>", 0)
    ending_in_it = project.prepare([*rows, {"text": "a<|endoftext|>", "label": 1}], "seq_cls")
    assert ending_in_it.tokenizer_changes.pad_token == "<|im_start|>"
