"""What other trainers' rows say is either read or named in a warning."""

import re

import pytest

from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import BOS, EOS, assistant, trl_template, user

Q, YES, NO = user("Q"), assistant("Yes"), assistant("No")


def test_every_flag_keeps_a_turn_out_of_the_loss(project):
    flags = [
        {"train": False},
        {"training": "false"},
        {"loss_mask": 0},
        {"loss_weight": 0.0},
        {"masked": True},
        {"loss": "false"},
    ]
    data = project.prepare([{"messages": [Q, NO | flag, Q, YES | {"train": True}]} for flag in flags])
    assert [project.targets(example) for example in data.train] == [["Yes<|im_end|>"]] * len(flags)
    assert data.warnings == []


def test_keys_and_columns_that_are_not_read_are_named_once(project):
    parts = user([{"type": "text", "value": "Q", "train": False}])
    row = {"messages": [parts, YES | {"train_detail": [1], "loss_scale": 2.5, "refusal": None}]}
    extras = {"system_prompt": "S", "score_chosen": 1, "id": 7, "margin": 1, "input_ids": [1]}
    columns, keys = project.prepare([row | extras] * 3).warnings
    assert re.findall(r"'([\w.]+)'", columns) == ["system_prompt"]
    assert set(re.findall(r"'([\w.]+)'", keys)) == {
        "input_ids",
        "content.train",
        "train_detail",
        "loss_scale",
        "margin",
    }
    assert keys.count("line 1") == 5 and "line 2" not in keys


@pytest.mark.parametrize(
    ("task", "row", "named"),
    [
        ("sft", {"text": "Q", "completion": "No"}, "the field 'completion'"),
        ("sft", {"messages": [Q, YES], "completion": "No"}, "the field 'completion'"),
        ("sft", {"messages": [Q, YES], "response": "No"}, "the field 'response'"),
        ("sft", {"messages": [Q, YES], "context": "A passage"}, "the field 'input'"),
        ("sft", {"messages": [Q, YES], "prompt": "P", "completion": "No"}, "the field 'messages'"),
        ("sft", {"messages": [Q | {"train": True}, YES]}, "asks to train a user message"),
        ("dpo", {"prompt": "P", "chosen": [Q, YES], "rejected": [Q, NO]}, "the field 'prompt'"),
        ("seq_cls", {"prompt": "P", "text": "Q", "label": 0.5}, "the field 'prompt'"),
        (
            "sft",
            {"messages": [Q, YES], "prompt": "Q", "query": "Q", "response": "Yes", "text": "Q: Yes"},
            None,
        ),
        ("sft", {"messages": [Q | {"train": False}], "response": "Yes"}, None),
        ("dpo", {"prompt": "Q", "messages": [Q, YES], "chosen": [Q, YES], "rejected": [Q, NO]}, None),
    ],
)
def test_what_is_left_unread_is_named_unless_it_repeats_what_is_read(project, task, row, named):
    warnings = project.prepare([row], task).warnings
    assert [named in warning for warning in warnings] == ([True] if named else [])


def test_a_refusal_is_the_assistants_text(project):
    turns = [assistant(None, refusal="No"), assistant([{"type": "refusal", "refusal": "No"}])]
    data = project.prepare([{"messages": [Q, turn]} for turn in turns])
    assert [project.targets(example) for example in data.train] == [["No<|im_end|>"]] * 2
    assert data.warnings == []


def test_anthropics_calls_and_results_give_the_tokens_of_openais(project):
    project.model(trl_template("qwen2_5"))
    calls = [{"id": city, "name": "weather", "arguments": {"city": city}} for city in "AB"]
    results = [{"role": "tool", "tool_call_id": "A", "content": "Rain"}, {"role": "tool", "content": ""}]
    uses = [{"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}} for city in "AB"]
    parts = [
        {"type": "tool_result", "tool_use_id": "A", "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": "B", "is_error": False},
        {"type": "text", "text": "Q"},
    ]
    openai = {"messages": [Q, assistant("", tool_calls=calls), *results, Q, YES]}
    anthropic = {"messages": [Q, assistant(uses), user(parts), YES]}
    data = project.prepare([openai, anthropic])
    first, second = ((project.texts(example), project.targets(example)) for example in data.train)
    assert first == second and "<tool_response>\nRain" in first[0][0] and data.warnings == []

    parts[1]["is_error"] = True
    (warning,) = project.prepare([anthropic]).warnings
    assert "'is_error'" in warning


def test_other_trainers_pairs_give_the_same_tokens(project):
    system = {"role": "system", "content": "S"}
    rows = [
        {"prompt": [system, Q], "chosen": [YES], "rejected": [NO]},
        {"system": "S", "chosen": [Q, YES], "rejected": [Q, NO]},
        {"system": "S", "prompt": "Q", "chosen": [Q, YES], "rejected": [Q, NO]},
        {"system": "S", "prompt": "Q", "chosen": [YES], "rejected": [NO]},
        {"system": "S", "messages": [Q, YES], "rejected_messages": [Q, NO]},
        {"chosen_messages": [system, Q, YES], "rejected_messages": [system, Q, NO]},
        {"input": {"messages": [system, Q]}, "preferred_output": [YES], "non_preferred_output": [NO]},
    ]
    data = project.prepare(rows, "dpo")
    assert [project.texts(example) for example in data.train] == [project.texts(data.train[0])] * len(rows)
    assert data.warnings == []


def test_a_kto_tag_is_a_label_and_enable_thinking_an_option(project):
    project.model("{{ enable_thinking }}" + (project.model() / "chat_template.jinja").read_text())
    train = project.prepare([{"messages": [Q, NO], "kto_tag": False, "enable_thinking": False}], "kto").train
    assert train.labels.tolist() == [[0]] and project.texts(train[0])[0].startswith("False")


@pytest.mark.parametrize(
    "row", [{"id": 1, "Question": "Q", "answer": "Yes"}, {"input": [Q], "output": [YES]}]
)
def test_the_advice_for_unknown_columns_works(project, row):
    rows = [row]
    with pytest.raises(NemoLiteError) as caught:
        project.prepare(rows)
    data = project.prepare(rows, columns=dict(re.findall(r"\+data\.columns\.(\w+)=(\S+)", str(caught.value))))
    assert project.targets(data.train[0]) == ["Yes<|im_end|>"] and data.warnings == []


def test_a_text_gets_no_second_eos_or_bos(project):
    rows = [{"text": "ab<|eos|>\n"}, {"prompt": "a", "completion": "b<|eos|> \n"}]
    assert [each.sequences[0].tokens.tolist() for each in project.prepare(rows).train] == [
        [BOS, 97, 98, EOS]
    ] * 2
    train = project.prepare([{"text": "<|bos|>a", "label": 0}, {"text": "a", "label": 1}], "seq_cls").train
    assert [each.sequences[0].tokens.tolist() for each in train] == [[BOS, 97]] * 2


def test_tokenized_rows_keep_their_ids_and_targets(project):
    (project.folder / "a.csv").write_text('input_ids,labels\n"[5, 6, 7, 8]","[-100, -100, 7, 8]"\n')
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]},
        {"input_ids": [0, 5, 6, 7, 8], "labels": [0, 5, -100, 7, 8], "attention_mask": [0, 1, 1, 1, 1]},
    ]
    for source in rows, str(project.folder / "a.csv"):
        data = project.prepare(source)
        assert data.warnings == []
        for example in data.train:
            assert example.sequences[0].tokens.tolist() == [5, 6, 7, 8]
            assert example.sequences[0].is_target.tolist() == [False, False, True, True]
    assert project.prepare([{"input_ids": [5, 6, 7]}]).train.target_counts.tolist() == [[2]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6], "labels": [6, -100]}, "labels has 6 at position 0.*not shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "labels has 1 entries, but input_ids has 2"),
        ({"input_ids": [5, -100]}, "token id -100 is outside"),
        ({"input_ids": [5, 6], "attention_mask": [1, 2]}, "attention_mask must hold only 0 and 1"),
        ({"input_ids": ["a"]}, "input_ids must be a list of integers"),
    ],
)
def test_bad_tokenized_rows(project, row, message):
    with pytest.raises(NemoLiteError, match=f"line 1: {message}"):
        project.prepare([row])
