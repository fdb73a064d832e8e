"""Each kind of row, for each task, and rows that are too long."""

import json

import pytest

from nemo_lite.data.prepare import prepare_data
from nemo_lite.data.tokens.shapes import split_shared_prompt
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import BOS, DAY, EOS, assistant, edit_json, user

Q, YES, NO = user("Q"), assistant("Yes"), assistant("No")
SYSTEM = {"role": "system", "content": "S"}
HEADER = "<|bos|><|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def edit_post_processor(folder, change):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    edit_json(folder / "tokenizer.json", post_processor=change(tokenizer["post_processor"]))


def test_plain_text_has_one_bos_and_one_eos(project):
    def add_eos(processor):
        processor["single"].append({"SpecialToken": {"id": "<|eos|>", "type_id": 0}})
        processor["special_tokens"]["<|eos|>"] = {"id": "<|eos|>", "ids": [EOS], "tokens": ["<|eos|>"]}
        return processor

    edit_post_processor(project.model(), add_eos)
    rows = [{"text": "ab"}, {"text": "<|bos|>ab<|eos|>"}, {"prompt": "a", "completion": "b"}]
    data = project.prepare(rows)
    assert [example.sequences[0].tokens.tolist() for example in data.train] == [[BOS, 97, 98, EOS]] * 3
    assert [project.targets(example) for example in data.train] == [["ab<|eos|>"]] * 2 + [["b<|eos|>"]]
    assert data.tokenizer_changes.stop_token_ids == (EOS,)


def test_token_ids_are_taken_as_they_are_with_no_tokenizer(project):
    (project.model() / "tokenizer.json").unlink()
    [sequence] = project.prepare([{"prompt": [5, 6], "completion": [7, EOS, 8]}]).train[0].sequences
    assert sequence.tokens.tolist() == [5, 6, 7, EOS, 8]
    assert sequence.is_target.tolist() == [False, False, True, True, True]
    pair = project.prepare([{"chosen": [5, 6, 7], "rejected": [5, 6, 8, 9]}], "reward").train
    assert pair.prompt_lengths.tolist() == [2] and pair.lengths.tolist() == [[3, 4]]
    with pytest.raises(NemoLiteError, match="has no tokenizer"):
        project.prepare([{"text": "a"}])


@pytest.mark.parametrize(
    ("name", "one", "two"),
    [
        ("position_ids", [0, 1, 2, 3], [0, 1, 0, 1]),
        ("seq_lengths", [4], [2, 2]),
        ("cu_seqlens", [0, 4], [0, 2, 4]),
    ],
)
def test_a_packed_row_is_refused(project, name, one, two):
    with pytest.raises(NemoLiteError, match=r"1 of 2 rows that pack several sequences.*line 2"):
        project.prepare([{"input_ids": [5, 6, 7, 8], name: value} for value in (one, two)])


def test_text_and_token_ids_mix(project):
    rows = [{"prompt": "a", "completion": [98]}, {"prompt": [97], "completion": "b"}]
    tokens = [example.sequences[0].tokens.tolist() for example in project.prepare(rows).train]
    assert tokens == [[BOS, 97, 98], [97, 98, EOS]]


def test_ids_beyond_the_models_vocabulary_are_refused(project):
    project.model(tokens=["<|new|>"], vocab_size=261)
    with pytest.raises(NemoLiteError, match=r"line 2: token id 261 \('<\|new\|>'\) is outside"):
        project.prepare([{"text": "fine"}, {"text": "<|new|>"}])
    for wrong in 261, 2**40:
        with pytest.raises(NemoLiteError, match=f"line 1: token id {wrong} is outside .*261"):
            project.prepare([{"prompt": [1], "completion": [wrong]}])


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_every_spelling_of_a_pair_gives_the_same_tokens(project, task):
    rows = [
        {"prompt": [Q], "chosen": [YES], "rejected": [NO]},
        {"chosen": [Q, YES], "rejected": [Q, NO]},
        {"prompt": "Q", "chosen": [Q, YES], "rejected": [Q, NO], "messages": [Q, YES]},
        {"prompt": [Q], "chosen": [Q, YES], "rejected": [Q, NO]},
        {"prompt": "Q", "chosen": [YES], "rejected": [NO]},
        {"prompt": [Q], "chosen": "Yes", "rejected": "No"},
        {"messages": [Q], "chosen": YES, "rejected": NO},
        {"messages": [Q, YES], "rejected_response": "No"},
    ]
    data = project.prepare(rows, task)
    assert len(data.train) == len(rows)
    for example in data.train:
        assert project.texts(example) == [HEADER + "Yes<|im_end|>\n", HEADER + "No<|im_end|>\n"]
        assert project.decode(example.sequences[1].tokens[: example.prompt_length]) == HEADER
        assert project.targets(example, 1) == (["No<|im_end|>"] if task == "dpo" else [])


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("", "Yes ", "No"),
        ("Q: pet? A:", " cat", " cow"),
        ("Q: pet? A:", " cat", " cat food"),
        ("\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Pet?\n\nAssistant:", " I like cats", " I like cows"),
        ("Frage:", " Größe", " Größer"),
        ("Вопрос:", " кошка", " корова"),
        ("प्रश्न:", " किताब", " किसान"),
        ("猫が好き。犬も", "好き", "嫌い"),
    ],
)
def test_a_pair_without_a_prompt_is_split_and_loses_nothing(project, prompt, chosen, rejected):
    assert split_shared_prompt(prompt + chosen, prompt + rejected) == (prompt, [chosen, rejected])
    example = project.prepare([{"chosen": prompt + chosen, "rejected": prompt + rejected}], "dpo").train[0]
    assert project.texts(example) == [f"<|bos|>{prompt}{answer}<|eos|>" for answer in (chosen, rejected)]
    assert project.targets(example, 0) + project.targets(example, 1) == [
        f"{answer}<|eos|>" for answer in (chosen, rejected)
    ]


def test_conversations_that_share_no_turn_train_only_the_assistant(project):
    example = project.prepare([{"chosen": [Q, YES], "rejected": [user("R"), NO]}], "dpo").train[0]
    assert [project.targets(example, side) for side in (0, 1)] == [["Yes<|im_end|>"], ["No<|im_end|>"]]


def test_with_no_bos_and_no_prompt_the_first_token_is_context(project):
    edit_post_processor(project.model(), lambda _: None)
    pair = project.prepare([{"chosen": "Yes", "rejected": "No"}], "dpo")
    assert pair.train[0].prompt_length == 0 and project.targets(pair.train[0], 1) == ["o<|eos|>"]
    assert "first token is no target" in pair.warnings[0]
    assert project.prepare([{"chosen": "Yes", "rejected": "No"}], "kto").train.prompt_lengths.tolist() == [
        1,
        1,
    ]


def test_an_empty_answer_is_just_eos(project):
    example = project.prepare([{"prompt": "Q", "chosen": "A", "rejected": ""}], "dpo").train[0]
    assert project.targets(example, 1) == ["<|eos|>"]


def test_kto_reads_labels_and_puts_all_chosen_answers_first(project):
    rows = [{"prompt": "p", "chosen": "a", "rejected": "b"}, {"prompt": "q", "chosen": "c", "rejected": "d"}]
    train = project.prepare(rows, "kto").train
    assert [project.targets(example)[0][0] for example in train] == ["a", "c", "b", "d"]
    assert train.labels.tolist() == [[1], [1], [0], [0]] and train.source_rows.tolist() == [0, 1, 0, 1]

    rows = [{"messages": [Q, NO, Q, YES], "label": "yes"}, {"prompt": [Q], "completion": [NO], "label": 0}]
    train = project.prepare(rows, "kto").train
    assert [project.targets(example) for example in train] == [["Yes<|im_end|>"], ["No<|im_end|>"]]
    assert train.labels.tolist() == [[1], [0]]


def test_kto_warns_of_weights_that_do_not_suit_the_labels(project):
    rows = [{"prompt": "p", "completion": "a", "label": label} for label in (True, False, False, False)]
    [warning] = project.prepare(rows, "kto").warnings
    assert "1 desirable and 3 undesirable" in warning and "between 3 and 4" in warning
    assert project.prepare(rows, "kto", loss={"desirable_weight": 3.5}).warnings == []
    assert "only undesirable" in project.prepare(rows[1:], "kto").warnings[0]


def test_a_reward_pair_carries_its_margin(project):
    pair = {"prompt": "Q", "chosen": "a", "rejected": "b"}
    assert project.prepare([pair | {"margin": 1.5}, pair], "reward").train.labels.tolist() == [[1.5], [0]]


def test_a_classifier_reads_text_with_nothing_appended(project):
    train = project.prepare([{"text": "ab", "label": 0}, {"messages": [Q], "label": 1}], "seq_cls").train
    assert [project.texts(example) for example in train] == [
        ["<|bos|>ab"],
        ["<|bos|><|im_start|>user\nQ<|im_end|>\n"],
    ]


def test_rows_with_nothing_to_train_on_are_counted(project):
    muted = assistant("No", weight=0)
    rows = [
        {"messages": [Q]},
        {"messages": [Q, muted]},
        {"prompt": [Q], "completion": [muted]},
        {"text": "a"},
    ]
    data = project.prepare(rows, max_left_out=0.75)
    assert data.train.source_rows.tolist() == [3]
    assert "3 of 4 rows left out for having no token to train on" in data.warnings[0]


LONG_PROMPT = {"prompt": list(range(40)), "completion": [1, 2, 3]}
LONG_ANSWER = {"prompt": [1, 2], "completion": list(range(40))}
EXACT = {"prompt": [1, 2], "completion": list(range(30))}


def test_overlong_rows_are_dropped_cut_or_refused(project):
    rows = [LONG_PROMPT, LONG_ANSWER, EXACT]
    dropped = project.prepare(rows, max_length=32, max_left_out=1)
    assert dropped.train.source_rows.tolist() == [2]
    assert "2 of 3 rows left out for having more than 32 tokens" in dropped.warnings[0]

    cut = project.prepare(rows, max_length=32, overlong="truncate")
    assert [example.sequences[0].tokens.tolist() for example in cut.train] == [[1, 2, *range(30)]] * 2
    assert "1 of 3 rows left out because no answer starts" in cut.warnings[0] and "line 1" in cut.warnings[0]
    assert "1 of 3 rows cut to" in cut.warnings[1] and "line 2" in cut.warnings[1]

    with pytest.raises(NemoLiteError, match=r"line 1: the row has 43 tokens, and data\.max_length is 32"):
        project.prepare(rows, max_length=32, overlong="error")
    with pytest.raises(NemoLiteError, match=r"data\.train has no usable row\. 1 of 1 rows left out"):
        project.prepare([LONG_PROMPT], max_length=32, overlong="truncate")


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_source_may_not_lose_most_of_its_rows(project, split):
    fine, lossy = (
        project.write("fine.jsonl", [EXACT] * 9),
        project.write("lossy.jsonl", [EXACT, *[LONG_PROMPT] * 2]),
    )
    settings = project.settings(train=fine, max_length=32)

    def prepare(is_resumed=False, **data):
        update = {"data": settings.data.model_copy(update={split: [fine, lossy]} | data)}
        return prepare_data(settings.model_copy(update=update), project.source, DAY, is_resumed)

    assert len(getattr(prepare(max_left_out=0.7), split)) == 10  # The calls below find this in the cache.
    with pytest.raises(NemoLiteError, match=rf"data.{split}: \S+lossy.jsonl loses 2 of its 3 rows"):
        prepare()
    assert "loses 2 of its 3 rows" in prepare(is_resumed=True).warnings[-1]


@pytest.mark.parametrize("name", ["response", "completion"])
@pytest.mark.parametrize(
    "own",
    [
        {"messages": [Q, NO]},
        {"messages": [Q], "response": "No"},
        {"prompt": [Q], "completion": [NO]},
        {"prompt": "Q", "chosen": [NO], "rejected": [NO]},
        {"query": "Q", "response": "No"},
        {"query": "Q", "chosen": "No", "rejected": "Never"},
        {"chosen": [Q, NO], "rejected": [Q, assistant("Never")]},
        {"messages": [Q, NO], "rejected_response": "Never"},
    ],
    ids=lambda own: "+".join(own),
)
def test_a_named_answer_is_trained_and_never_the_rows_own(project, own, name):
    data = project.prepare([own | {"mine": "Yes"}, own | {"mine": None}], columns={name: "mine"})
    [example] = data.train
    assert project.texts(example) == [HEADER + "Yes<|im_end|>\n"] and project.targets(example) == [
        "Yes<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("task", "name", "own"),
    [
        ("sft", "prompt", {"messages": [Q, YES]}),
        ("sft", "system", {"prompt": "Q", "completion": "A"}),
        ("sft", "input", {"messages": [Q, YES]}),
        ("dpo", "chosen", {"messages": [Q, YES], "rejected_response": "No"}),
        ("dpo", "prompt", {"chosen": [Q, YES], "rejected": [Q, NO]}),
        ("kto", "label", {"prompt": "Q", "chosen": "a", "rejected": "b"}),
    ],
)
def test_a_named_column_that_the_rows_own_fields_would_override_is_refused(project, task, name, own):
    with pytest.raises(NemoLiteError, match=r"1 of 1 rows with a column that data\.columns names"):
        project.prepare([own | {"mine": "true"}], task, columns={name: "mine"})


def test_the_weights_of_a_row_and_of_its_messages_multiply(project):
    chat = [Q, assistant("a", weight=0.5), Q, assistant("b", weight=0), Q, assistant("c")]
    rows = [{"text": "plain", "weight": 70}] * 300  # They fill a chunk that has no weights.
    rows += [
        {"messages": chat, "w": 3},
        {"text": "ab", "w": "0.25"},
        {"text": "ab", "w": 1},
        {"text": "ab", "w": 0},
    ]
    train = project.prepare(rows, columns={"weight": "w"}).train
    *_, turns, text, unweighted = (example.sequences[0] for example in train)
    assert (
        turns.weights[turns.is_target].tolist() == [1.5, 1.5, 3, 3]
        and not turns.weights[~turns.is_target].any()
    )
    assert text.weights.tolist() == [0, 0.25, 0.25, 0.25]
    assert len(train) == 303 and unweighted.weights is None and train[0].sequences[0].weights is None

    def document(weight):
        return project.prepare(
            [{"text": "ab", "w": weight}], columns={"weight": "w"}, max_length=3, overlong="split"
        ).train

    assert [example.sequences[0].weights.tolist() for example in document(2)] == [[0, 2, 2], [0, 2]]
    assert document(2).fingerprint != document(3).fingerprint
    with pytest.raises(NemoLiteError, match="weight must be a finite number from 0"):
        document(-1)
    with pytest.raises(NemoLiteError, match="0 or 1 for task=kto"):
        project.prepare([{"messages": chat, "label": True}], "kto")
    with pytest.raises(NemoLiteError, match="weight has no effect on task=dpo"):
        project.prepare([{"chosen": "a", "rejected": "b", "w": 2}], "dpo", columns={"weight": "w"})


def test_max_length_is_the_models_context_at_most(project):
    assert project.prepare([EXACT]).max_length == 512
    with pytest.raises(NemoLiteError, match="more than the model's context of 512"):
        project.prepare([EXACT], max_length=513)


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_identical_pairs_are_counted(project, task):
    answers = [("same", "same"), ("long start, a", "long start, b"), ("a", "b")]
    rows = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    data = project.prepare(rows, task, max_length=8, overlong="truncate")
    _, identical, once_cut = data.warnings
    assert len(data.train) == 3
    assert "1 of 3 rows with identical" in identical and "line 1" in identical
    assert "identical once cut" in once_cut and "line 2" in once_cut


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("sft", {"prompt": "Q", "score": 1}, "task=sft needs .* has prompt, score"),
        ("dpo", {"prompt": "Q", "chosen": "A"}, "task=dpo needs chosen and rejected"),
        ("dpo", {"chosen": "A", "rejected": [1]}, "with no prompt, chosen and rejected must both be"),
        ("sft", {"prompt": [Q], "completion": [SYSTEM, user("R"), YES]}, "an answer opens with a system"),
        ("kto", {"prompt": "Q", "completion": "A"}, "task=kto needs prompt, completion and label"),
        ("kto", {"messages": [Q], "label": True}, "the last of the messages must be the assistant's"),
        ("sft", {"prompt": [1], "completion": [YES]}, "a prompt of token ids cannot go with"),
    ],
)
def test_a_row_of_the_wrong_shape_is_named(project, task, row, message):
    with pytest.raises(NemoLiteError, match=f"train.jsonl, line 1: {message}"):
        project.prepare([row], task)


@pytest.mark.parametrize("task", ["dpo", "reward", "kto"])
def test_pairs_whose_prompt_is_in_an_unknown_column_are_refused(project, task):
    rows = [
        {"question": "Q", "chosen": "Yes", "rejected": "No"},
        {"chosen": [Q, YES], "rejected": [user("R"), NO]},
    ]
    with pytest.raises(NemoLiteError, match=r"1 of 2 rows whose chosen and rejected have no prompt.*line 1"):
        project.prepare(rows, task)
    assert project.prepare(rows, task, columns={"prompt": "question"}).warnings == []


def test_a_repeated_prompt_is_written_once_wherever_its_system_message_is(project):
    rows = [
        {"prompt": [SYSTEM, Q], "chosen": [YES], "rejected": [NO]},
        {"prompt": [SYSTEM, Q], "chosen": [Q, YES], "rejected": [Q, NO]},
        {"system": "S", "prompt": [Q], "chosen": [Q, YES], "rejected": [Q, NO]},
        {"prompt": [Q], "chosen": [SYSTEM, Q, YES], "rejected": [SYSTEM, Q, NO]},
    ]
    first, *others = map(project.texts, project.prepare(rows, "dpo").train)
    assert others == [first] * 3


def test_last_turn_also_holds_within_a_completion(project):
    rows = [{"prompt": [Q], "completion": [NO, Q, YES]}]
    assert len(project.targets(project.prepare(rows).train[0])) == 2
    assert project.targets(project.prepare(rows, train_on="last_turn").train[0]) == ["Yes<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "t"}, {"train_on": "last_turn"}, "despite data.train_on=last_turn"),
        ({"text": "t"}, {"chat_template_kwargs": {"bos_token": ""}}, "the row is no conversation"),
        ({"prompt": "p", "completion": "c", "tools": [{"name": "f"}]}, {}, "the row is no conversation"),
    ],
)
def test_options_for_conversations_are_not_dropped_in_silence(project, row, options, expected):
    [warning] = project.prepare([{"messages": [Q, YES]}, row], **options).warnings
    assert "1 of 2 rows" in warning and expected in warning and "line 2" in warning


def test_a_rename_that_the_task_does_not_read_is_refused(project):
    rows, columns = [{"prompt": "Q", "chosen": "a", "rejected": "b", "gap": 2}], {"margin": "gap"}
    assert project.prepare(rows, "reward", columns=columns).train.labels.tolist() == [[2]]
    with pytest.raises(NemoLiteError, match=r"data\.columns\.margin has no effect on task=dpo"):
        project.prepare(rows, "dpo", columns=columns)


def test_what_the_reader_noticed_is_a_warning_and_is_given_once(project):
    path = project.write("rows.jsonl", [{"prompt": "p", "completion": "c", "system": "s"}])
    data = project.prepare(path, val=path)
    [warning] = data.warnings
    assert "its system is not used" in warning and not any("system" in note for note in data.notes)
