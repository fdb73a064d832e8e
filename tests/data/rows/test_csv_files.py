import csv
import gzip

import pytest

CLEAN = 'text,label\n"Hi, café",1.5\nNA,2\n"007\n""x""",-0.25\n'
ROWS = [
    {"text": "Hi, café", "label": 1.5},
    {"text": "NA", "label": 2.0},
    {"text": '007\n"x"', "label": -0.25},
]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("NA,2\n", "\n,\nNA,2\n  \n"),
        CLEAN.replace("text,label", " Text ,LABELS"),
        "Support tickets, 2024\n\n" + CLEAN,
        CLEAN.replace("NA,2\n", "\ufefftext,label\nNA,2\n"),
        'sep=;\ntext;label\nHi, café;1,5\nNA;2\n"007\n""x""";-0,25\n',
        'text\tlabel\nHi, café\t1.5\nNA\t2\n"007\n""x"""\t-0.25\n',
        'text, label\n"Hi, café", 1.5\nNA, 2\n"007\n""x""", -0.25\n',
        ',text,label,\n0,"Hi, café",1.5,\n1,NA,2\n2,"007\n""x""",-0.25,\n',
    ],
)
def test_spellings_give_the_clean_rows(files, content):
    assert files.fields("a.csv", content) == ROWS


def test_gzip_and_encoding(files):
    assert files.fields("a.CSV.gz", gzip.compress(CLEAN.encode("cp1252")), encoding="cp1252") == ROWS
    assert files.fields("b.csv", CLEAN.encode("utf-16"), encoding="utf-16") == ROWS


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_names_the_key(files, name, encoding):
    text = "text\ncafé\n" if name == "a.csv" else '{"text": "café"}\n'
    assert "data.encoding" in files.error(name, text.encode(encoding))


def test_unknown_encoding(files):
    assert "unknown encoding: utf-9" in files.error("a.csv", CLEAN, encoding="utf-9")


def test_places_count_lines_and_the_original_keeps_its_cells(files):
    rows = files.read(files.write("a.csv", 'Title\nid,Text,label\n01,"a\nb",1\n\n02, c,0\n'))
    assert [row.place for row in rows] == ["a.csv, line 3", "a.csv, line 6"]
    assert rows[1].original == {"id": "02", "Text": " c", "label": "0"}
    assert rows.notes == ["a.csv: the header is on line 2; skipped 'Title'."]


def test_a_value_that_is_a_field_name_is_no_header(files):
    assert "'sentence', 'kind'" in files.error("a.csv", "sentence,kind\nhello,text\nbye,image\n")


def test_tsv_with_quotes_that_quote_nothing(files):
    rows = files.fields("a.tsv", 'text\tlabel\n"Wow\t1\nso so\t0\ngood"\t1\n')
    assert [row["text"] for row in rows] == ['"Wow', "so so", 'good"']


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text,label\na,1\nb, c,0\n", "a.csv, line 3: the header on line 1 has 2 columns"),
        ("text,label\na\n", "a.csv, line 2: the header on line 1 has 2 columns"),
        ('text,label\na,1\n"b,0\nc,1\n', "a.csv, line 3: a quote is not closed"),
        ("text,text\na,b\n", "'text' more than once"),
        ("text,label\n", "no rows in a.csv"),
        ("", "no rows in a.csv"),
        ("text;label\na;1,5\nb;1.234\n", "Use one decimal mark"),
        ('text,label\na,"1,5"\n', "a.csv, line 2 has '1,5' as its label"),
        ("text,margin\na,1\nb,n/a\n", "a.csv, line 3: margin must be a finite number"),
        ("text,label\na,1e+999\n", "a.csv, line 2: label must be"),
    ],
)
def test_bad_files(files, content, expected):
    assert expected in files.error("a.csv", content)


def test_long_cells_are_read_and_the_csv_module_is_left_as_it_was(files):
    limit = csv.field_size_limit()
    assert files.fields("a.csv", "text\n" + "x" * 200_000) == [{"text": "x" * 200_000}]
    assert "line 2: the row is longer than the limit" in files.error("b.csv", "text\n" + "x" * 16_000_001)
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("cells", "labels", "note"),
    [
        (["1", " 0", "-1", ""], [1, 0, -1, None], None),
        (["1", "0.5", "1e-05"], [1.0, 0.5, 1e-5], None),
        (["1.0", "0.0"], [1.0, 0.0], "read as scores"),
        (["007", "NA", "1"], ["007", "NA", "1"], None),
        (["True", "false", "TRUE"], ["True", "false", "TRUE"], None),
        (["0.5", "NA", "1"], ["0.5", "NA", "1"], "a.csv, line 3 has 'NA'"),
        (["12%", "7%"], ["12%", "7%"], "class name"),
        (['["a"]', "[]", "['a', 'b']"], [["a"], [], ["a", "b"]], None),
        (["['a' 'b']", "['a']"], ["['a' 'b']", "['a']"], "class name"),
        (["[1]", "2"], ["[1]", "2"], "a.csv, line 3 has '2'"),
        (["card", "Card."], ["card", "Card."], "'Card.' is another class than 'card'"),
        (["a", "b", "a|b"], ["a", "b", "a|b"], "is one class"),
    ],
)
def test_the_whole_column_types_the_labels(files, cells, labels, note):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *(("x", cell) for cell in cells)])
    rows = files.read("a.csv")
    assert repr([row.fields.get("label") for row in rows]) == repr(labels)
    assert note in rows.notes[0] if note else not rows.notes


def test_labels_have_one_type_over_all_files(files):
    rows = files.read(files.write("a.csv", "text,label\na,1\n"), files.write("b.csv", "text,label\nb,x\n"))
    assert [row.fields["label"] for row in rows] == ["1", "x"]


def test_empty_cells(files):
    content = "prompt,chosen,rejected,margin,tools\nq,a,,,\nq,a,,2,\n"
    pair = {"prompt": "q", "chosen": "a", "rejected": ""}
    assert files.fields("a.csv", content) == [pair, pair | {"margin": 2}]
    assert files.read("a.csv").notes == ["a.csv: rejected is empty in every row."]


def test_a_row_of_totals_is_pointed_out(files):
    rows = files.read(files.write("a.csv", "text,label\na,1\nb,2\nTotal,3\n"))
    assert rows.notes == ["a.csv, line 4 is read as a row. If it holds totals, delete it."]


def test_an_empty_text_in_a_single_column_is_a_row_and_a_blank_line_is_not(files):
    assert files.fields("a.csv", 'text\na\n""\n\n \nb\n') == [{"text": "a"}, {"text": ""}, {"text": "b"}]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("1 NaN 2", [1, None, 2]),
        ("0.5 nan", [0.5, None]),
        ("a NaN b", ["a", None, "b"]),
        ("en nan", ["en", "nan"]),
    ],
)
def test_nan_is_a_missing_label(files, cells, labels):
    rows = files.read(files.write("a.csv", "text,label\n" + "".join(f"x,{cell}\n" for cell in cells.split())))
    assert repr([row.fields.get("label") for row in rows]) == repr(labels)
    assert len(rows.notes) == ("nan" in labels)


def test_lists_that_pandas_printed_are_pointed_out(files):
    printed = "[{'role': 'user', 'content': 'q'}\n {'role': 'assistant', 'content': 'a'}]"
    assert "without commas" in files.error("a.csv", f',messages\n0,"{printed}"\n')
    notes = files.read(files.write("b.csv", 'prompt,completion\n"[9, 8]",[7]\n')).notes
    assert len(notes) == 2 and all("looks like token ids" in note for note in notes)
