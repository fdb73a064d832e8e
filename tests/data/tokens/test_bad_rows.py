"""`data.bad_rows`, the counts of doubtful rows, and training on `best`."""

import json
from pathlib import Path

import pytest

from nemo_lite.support.errors import NemoLiteError
from tests.data.rows.test_other_files import workbook
from tests.data.tokens.helpers import assistant, user


def chat(number, answer="A"):
    return {"messages": [user(f"Q{number}"), assistant(answer)]}


def file_with(project, name, content):
    (project.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(project.folder / name)


def listed(message):
    lines = Path(message.rpartition("The full list is in ")[2]).read_text().splitlines()
    return [(each["place"].rpartition("/")[2], each["cause"]) for each in map(json.loads, lines)]


BAD_LINES = {
    1: ('{"messages": [{"role": "user", "content": "cut', "not valid JSON"),
    4: ('{"messages": [', "not valid JSON"),
    5: ("plain text", "not valid JSON"),
    8: ('["a list"]', "must be a JSON object"),
    9: (json.dumps({"messages": [{"role": "robot", "content": "?"}]}), "the role 'robot'"),
    12: ('{"text": "a", "text": "b"}', "stands twice"),
    13: ('{"text": "\\ud800"}', "half of a character"),
    15: ('{"prompt": [1], "completion": [99999]}', "outside the model's vocabulary"),
    17: ('{"prompt": "Q", "completion": "A", "label": false}', "labelled false"),
    22: ('{"prompt": "Q"}', "task=sft needs"),
}


def test_one_run_lists_every_bad_row_of_every_split_and_skip_trains_on_the_rest(project):
    lines = [BAD_LINES[n][0] if n in BAD_LINES else json.dumps(chat(n)) for n in range(1, 23)]
    train, val = file_with(project, "dirty.jsonl", "\n".join(lines)), [chat("a"), {"messages": 3}, chat("b")]
    with pytest.raises(NemoLiteError, match="The data has 11 bad rows") as caught:
        project.prepare(train, val=val)
    *found, last = listed(str(caught.value))
    assert [place for place, _ in found] == [f"dirty.jsonl, line {number}" for number in BAD_LINES]
    assert all(part in cause for (_, cause), (_, part) in zip(found, BAD_LINES.values(), strict=True))
    assert last[0] == "val.jsonl, line 2"

    data, good = (
        project.prepare(train, val=val, bad_rows="skip"),
        [n for n in range(1, 23) if n not in BAD_LINES],
    )
    assert listed(data.warnings[-1]) == [*found, last]
    assert data.train.source_rows.tolist() == [number - 1 for number in good]
    assert data.train.fingerprint == project.prepare(list(map(chat, good))).train.fingerprint
    with pytest.raises(NemoLiteError, match="loses 10 of its 22 rows"):
        project.prepare(train, bad_rows="skip", max_left_out=0.4)


@pytest.mark.parametrize(
    ("name", "content", "bad"),
    [
        ("a.csv", 'text,label\na,x\nb\n"c"d,x\ne,y\nf,\ng,x\n', ["line 3", "line 4", "line 6"]),
        (
            "a.xlsx",
            workbook(S=[["text", "label"], ["a", "x"], ["#N/A", "x"], ["e", "y"], ["g", "x"]]),
            ["row 3"],
        ),
        (
            "a.json",
            json.dumps(
                [{"text": "?", "label": 1}, *({"text": t, "label": n} for t, n in ("ax", "ey", "gx"))]
            ),
            ["row 1"],
        ),
        (
            "a.jsonl",
            '{"text": "a", "label": "x"}\n{\n  "text": oops,\n  "parts":\n  {"text": "z", "label": "x"}\n}\n'
            '{\n  "text": "e",\n  "label": "y"\n}\n{"text": "g", "label": "x"}',
            ["line 2"],
        ),
    ],
    ids=["csv", "xlsx", "json", "jsonl"],
)
def test_each_format_goes_on_after_a_bad_row(project, name, content, bad):
    data = project.prepare(file_with(project, name, content), "seq_cls", bad_rows="skip")
    assert [place for place, _ in listed(data.warnings[-1])] == [f"{name}, {place}" for place in bad]
    assert [project.texts(example)[0][-1] for example in data.train] == ["a", "e", "g"]
    assert data.train.labels.tolist() == [[0], [1], [0]]


def test_pieces_of_a_csv_row_are_never_taken_for_rows(project):
    broken = file_with(project, "a.csv", 'text,label\na,x\n"He said "no" and\nleft",y\nb,y\n')
    with pytest.raises(NemoLiteError, match=r"line 3: .* the rows after it cannot be told apart"):
        project.prepare(broken, "seq_cls", bad_rows="skip")


def test_duplicates_empty_answers_and_rows_that_leak_are_counted(project):
    same = {"query": "Q1", "response": "A"}
    train, test = [chat(1), chat(2), same, chat(2), chat(3, " ")], [chat(1), chat(2, "B"), chat(4)]
    data = project.prepare(train, test=test)
    assert [note.split(". First")[0] for note in data.notes] == [
        "data.train: 1 of 5 rows with an empty answer, which is kept",
        "data.train: 2 of 5 rows are duplicates of an earlier row, and are kept",
        "data.test: 1 of 3 rows are also in data.train, which flatters their metrics",
        "data.test: 1 of 3 rows have a prompt of data.train, with another answer",
    ]
    assert "line 3; " in data.notes[1] and len(data.train) == 5


def test_only_the_winners_are_trained_and_rows_without_one_are_no_loss(project):
    history = [user("Q"), assistant("Earlier"), user("Q"), assistant("Own")]
    rows = [
        {"messages": history, "best": "Won", "label": False},
        {"query": "Q", "response": "Own", "history": [["Q", "Earlier"]], "best": "Won"},
        {"messages": "broken", "best": None},
        *[chat(1) | {"best": None}] * 4,
    ]
    data = project.prepare(rows, val=[chat(2, "Own")], columns={"response": "best"})
    assert project.row_targets(data.train) == [["Won<|im_end|>"]] * 2
    assert project.row_targets(data.val) == [["Own<|im_end|>"]]
    assert data.warnings[0].startswith("data.train: 5 of 7 rows left out for having a null in best")
