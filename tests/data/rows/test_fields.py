import csv
import json

import pytest

from nemo_lite.data.rows.fields import as_bool
from nemo_lite.data.values import RowFault
from tests.settings import settings_for


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, USER, ANSWER = said("system", "s"), said("user", "q"), said("assistant", "a")
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
FLAT_CALL = {"name": "f", "arguments": '{"x": 1}'}
PAIR = {"prompt": [USER], "chosen": [ANSWER], "rejected": [said("assistant", "b")]}


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"Messages": [{"Role": " User", "Content": "q", "name": None}]}, {"messages": [USER]}),
        ({"system": "s", "conversations": [HUMAN, GPT]}, {"messages": [SYSTEM, USER, ANSWER]}),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "b"}}, PAIR),
        ({"instruction": "q", "input": "", "output": "a", "text": "all"}, {"messages": [USER, ANSWER]}),
        (
            {"instruction": "q", "context": "c", "response": "a"},
            {"messages": [said("user", "q\n\nc"), ANSWER]},
        ),
        ({"instruction": "q", "chosen": "a", "rejected": "b"}, PAIR),
        (
            {"query": "q", "response": "a", "history": [["q", "a"]], "rejected_response": "b"},
            {"messages": [USER, ANSWER, USER, ANSWER], "rejected_response": "b"},
        ),
        ({"prompt": "q", "response": "a"}, {"prompt": "q", "completion": "a"}),
        ({"prompt": [USER], "response": "a"}, {"prompt": [USER], "completion": [ANSWER]}),
        ({"prompt": [5, 6], "completion": []}, {"prompt": [5, 6], "completion": []}),
        ({"text": "t", "labels": [], "id": 3}, {"text": "t", "label": []}),
        ({"text": "t", "label": "1", "query": "q"}, {"text": "t", "label": "1"}),
        (
            {"messages": json.dumps([USER]), "tools": '[{"a": 1}]', "chat_template_kwargs": '{"b": false}'},
            {"messages": [USER], "tools": [{"a": 1}], "chat_template_kwargs": {"b": False}},
        ),
    ],
)
def test_row_forms(files, row, fields):
    (read,) = files.read(files.write("a.jsonl", [row]))
    assert (read.fields, read.original) == (fields, row)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (said("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), said("user", "ab")),
        (
            said("assistant", None, tool_calls=[{"id": "1", "function": FLAT_CALL}]),
            said("assistant", "", tool_calls=[{"id": "1"} | CALL]),
        ),
        ({"from": "function_call", "value": json.dumps(FLAT_CALL)}, said("assistant", "", tool_calls=[CALL])),
        (said("observation", {"é": 1}, tool_call_id="1"), said("tool", '{"é": 1}', tool_call_id="1")),
        (ANSWER | {"weight": 0.0, "tool_calls": []}, ANSWER | {"weight": 0}),
        (ANSWER | {"loss": False, "thinking": "hm"}, ANSWER | {"weight": 0, "reasoning_content": "hm"}),
    ],
)
def test_message_forms(files, given, message):
    assert files.fields("a.jsonl", [{"messages": [given]}]) == [{"messages": [message]}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [USER, said("narrator", "x")]}, "messages, message 2: the role 'narrator'"),
        ({"messages": [said("user", [{"type": "image_url"}])]}, "part of type 'image_url'"),
        ({"messages": [said("user", None)]}, "it has no content"),
        ({"messages": [{"content": "q"}]}, "it has no role"),
        ({"messages": [ANSWER | {"weight": -1}]}, "weight must be a finite number from 0"),
        ({"messages": [ANSWER | {"tool_calls": [{"name": "f", "arguments": "{x"}]}]}, "not valid JSON"),
        ({"messages": []}, "must be a list of messages"),
        ({"messages": "[" * 100 + "]" * 100}, "limit of 64 levels"),
        ({"messages": [SYSTEM, USER], "system": "other"}, "system message differ"),
        ({"prompt": "q", "completion": 42}, "completion must be text"),
        ({"prompt": [1, -2]}, "prompt must be text"),
        ({"text": 7}, "text must be a string"),
        ({"text": "t", "label": {"a": 1}}, "label must be"),
        ({"text": "t", "margin": True}, "margin must be"),
        ({"text": "t", "label": 1, "labels": [1]}, "+data.columns.label=label"),
    ],
)
def test_bad_rows_name_their_place(files, row, expected):
    message = files.error("a.jsonl", [{"text": "fine"}, row])
    assert message.startswith("a.jsonl, line 2: ")
    assert expected in message


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_conversations_in_cells(files, spell):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([PAIR, map(spell, PAIR.values())])
    assert files.fields("a.csv") == [PAIR]


def test_text_that_only_looks_like_a_conversation_stays_text(files):
    text = json.dumps([ANSWER])
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), ("[1, 2]", text), ("q", "plain")])
    for name in ("a.csv", files.write("a.jsonl", [{"prompt": "[1, 2]", "completion": text}])):
        rows = files.read(name)
        assert rows[0].fields == {"prompt": "[1, 2]", "completion": text}
        assert "read as plain text" in rows.notes[0]


def test_a_part_of_the_prompt_is_not_dropped_in_silence(files):
    files.write("a.jsonl", [{"system": "s", "question": "q", "answer": "a"}])
    plain = files.read("a.jsonl", columns={"prompt": "question", "completion": "answer"})
    assert "its system is not used" in plain.notes[0]
    chat = files.read("a.jsonl", columns={"query": "question", "response": "answer"})
    assert (chat[0].fields, chat.notes) == ({"messages": [SYSTEM, USER, ANSWER]}, [])


def test_renames(files):
    swap = {"chosen": "rejected", "rejected": "chosen"}
    assert files.fields("a.jsonl", [{"chosen": "a", "rejected": "b"}], columns=swap) == [
        {"chosen": "b", "rejected": "a"}
    ]
    rows = [{"text": "a", "label": 1, "Kind": "x"}, {"text": "b", "label": 2}]
    assert files.fields("b.jsonl", rows, columns={"label": "kind"}) == [
        {"text": "a", "label": "x"},
        {"text": "b"},
    ]


def test_bad_renames_list_what_there_is(files):
    files.write("a.csv", "text,label\na,1\n")
    assert "the fields are messages, prompt" in files.error("a.csv", columns={"category": "label"})
    assert "no column 'kind'. It has 'text', 'label'" in files.error("a.csv", columns={"label": "kind"})
    assert files.fields("a.csv", columns={"label": "kind"}, key="data.val") == [{"text": "a", "label": 1}]


def test_as_bool():
    assert all(as_bool(value) is True for value in (True, 1, 1.0, "1", "TRUE", " Yes"))
    assert all(as_bool(value) is False for value in (False, 0, 0.0, "0", "False", "no"))
    for value in (2, -1, 0.5, "maybe", "", [1]):
        with pytest.raises(RowFault, match="the label must be"):
            as_bool(value)


@pytest.mark.parametrize(
    ("row", "columns", "fields"),
    [
        ({"mine": "t", "messages": [USER, ANSWER]}, {"text": "mine"}, {"text": "t"}),
        ({"mine": "t", "prompt": "p", "response": "r"}, {"text": "mine"}, {"text": "t"}),
        (
            {"mine": [USER, ANSWER], "text": "t", "completion": "c"},
            {"messages": "mine"},
            {"messages": [USER, ANSWER]},
        ),
        ({"mine": [USER], "prompt": "p", "chosen": "a", "rejected": "b"}, {"messages": "mine"}, PAIR),
        (
            {"mine": "a", "prompt": "q", "completion": "c"},
            {"response": "mine"},
            {"prompt": "q", "completion": "a"},
        ),
        (
            {"mine": "b", "messages": [USER, ANSWER], "chosen": "c", "rejected": "r"},
            {"rejected_response": "mine"},
            {"messages": [USER, ANSWER], "rejected_response": "b"},
        ),
        (
            {"messages": [USER, ANSWER], "prompt": "q", "response": "a"},
            {},
            {"messages": [USER, ANSWER], "prompt": "q"},
        ),
    ],
)
def test_of_two_forms_in_a_row_the_named_one_is_read(files, row, columns, fields):
    assert files.fields("a.jsonl", [row], columns=columns) == [fields]


def test_a_rename_drops_nothing_from_a_source_without_that_column(files):
    row = {"text": "t", "messages": [USER, ANSWER]}
    rows = files.read(
        files.write("a.jsonl", [{"body": "b"}]), files.write("b.jsonl", [row]), columns={"text": "body"}
    )
    assert [row.fields for row in rows] == [{"text": "b"}, row]


def test_a_column_with_our_name_can_be_left_unread(files):
    files.write("a.jsonl", [{"text": "t", "labels": {"spam": 0.1}}])
    assert "+data.columns.label=null" in files.error("a.jsonl")
    columns = settings_for("+data.columns.label=null").data.columns
    assert files.fields("a.jsonl", columns=columns) == [{"text": "t"}]
