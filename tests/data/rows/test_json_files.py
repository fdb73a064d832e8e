import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

ROWS = [
    {"text": "2024-01-02", "label": 1},
    {"text": "a\u2028b ${x} \U0001f600", "label": 0.5},
    {"text": "NA"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n\ufeff".join(LINES) + "\r\n",
        json.dumps(ROWS),
        "[" + "".join(line + ",\n" for line in LINES) + "]",
        " ".join(LINES),
        "\ufeff".join(LINES),
        json.dumps(ROWS).replace('"NA"', '"NA", "label": NaN'),
        json.dumps({"data": ROWS}, indent=2),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps({"version": 1, "data": ROWS}),
        "\n".join(LINES).replace('"NA"', '"NA", "label": NaN, "margin": null'),
    ],
)
def test_spellings_keep_values_and_types(files, content):
    assert repr(files.fields("a.json", content)) == repr(ROWS)


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('{"text": "a', "not valid JSON"),
        ("{'text': 'a'}", "not valid JSON"),
        ('"a"', "a row must be a JSON object"),
        ('{"text": "a", "id": 1, "text": "b"}', "the key 'text' stands twice"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"text": ' + "[" * 70 + "]" * 70 + "}", "limit of 64 levels"),
        ('{"text": ' + "[" * 100_000, "limit of 64 levels"),
    ],
    ids=range(8),
)
def test_a_broken_line_is_named(files, broken, expected):
    message = files.error("a.jsonl", f"{LINES[0]}\n\n{broken}\n{LINES[1]}\n")
    assert message.startswith("a.jsonl, line 3: ")
    assert expected in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[\n{"text": "a"},\n7]', "a.json, row 2: a row must be"),
        ('[{"text": "a"}, {"text": "b]', "a.json, row 2: not valid JSON"),
        ('[{"text": "a"},', "a.json, row 2: not valid JSON"),
        ('[{"text": "a", "text": "b"}]', "row 1: the key 'text' stands twice"),
        (b"[\n" + b'{"text": "a"},\n' * 9000 + b'{"text": "\xe9"}]', "set data.encoding"),
    ],
    ids=range(5),
)
def test_broken_arrays(files, content, expected):
    assert expected in files.error("a.json", content)


def test_an_endless_row_is_refused(files):
    content = gzip.compress(b'{"text": "' + b"x" * 40_000_000, compresslevel=1)
    assert "line 1: the row is longer than the limit" in files.error("a.jsonl.gz", content)


def test_gzip(files):
    content = gzip.compress("\n".join(LINES).encode())
    assert files.fields("a.jsonl.gz", content) == ROWS
    assert "b.jsonl.gz is damaged, cut short" in files.error("b.jsonl.gz", content[:-20])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(VALUES, min_size=1, max_size=8), st.booleans(), st.sampled_from([None, 1]))
def test_an_array_gives_back_any_values(files, values, ensure_ascii, indent):
    written = [{"text": "é🙂" * 2100, "other": value} for value in values]
    rows = files.read(files.write("a.json", json.dumps(written, ensure_ascii=ensure_ascii, indent=indent)))
    assert repr([row.original for row in rows]) == repr(written)
