"""Text files, workbooks and folders of Parquet parts."""

import datetime
import gzip
import io
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from nemo_lite.data.readers import reading
from nemo_lite.data.rows import records

TEXT = "One é\ntwo\n\n  Three\n \nfour\n\n\n\n\nFive\n"


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


@pytest.mark.parametrize("sample_by", ["line", "paragraph", "document"])
def test_text_files_give_the_rows_of_datasets_without_the_blank_ones(files, sample_by):
    theirs = datasets.Dataset.from_text(files.write("a.txt", TEXT), sample_by=sample_by, cache_dir="theirs")
    expected = [row for row in theirs if row["text"].strip()]
    assert files.fields("a.txt", sample_by=sample_by) == expected
    windows = gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert files.fields("b.txt.gz", windows, sample_by=sample_by) == expected


def test_a_document_beyond_the_row_limit_needs_split(files, monkeypatch):
    for module in reading, records:
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 20)
    assert "data.overlong=split" in files.error("a.txt", TEXT, sample_by="document")
    assert files.fields("a.txt", sample_by="document", overlong="split") == [{"text": TEXT}]


def test_a_workbook_reads_like_its_csv_file(files):
    rows = [
        ["Reviews of May"],
        [],
        [None, " Text", "Label", "note"],
        [None, "007", 1],
        [None, None, None],
        [None, 42, "2", "x"],
        [None, datetime.datetime(2024, 1, 2), 3.0],
        [None, "a_x000D_\nb", None],
    ]
    read = files.read(files.write("a.xlsx", workbook(About=[["Made by Ann"]], Data=rows, Empty=[])))
    assert repr([row.fields for row in read]) == repr(
        [
            {"text": "007", "label": 1},
            {"text": "42", "label": 2},
            {"text": "2024-01-02", "label": 3},
            {"text": "a\nb"},
        ]
    )
    assert read[1].place == "a.xlsx, row 6"
    assert "and not 'About'" in read.notes[0] and "the header is on row 3" in read.notes[1]


def test_one_of_several_sheets_must_be_named(files):
    content = workbook(train=[["text"], ["a"], [], ["b"]], test=[["text"], ["c"]])
    assert "Name one as a.xlsx:train" in files.error("a.xlsx", content)
    assert files.fields("a.xlsx:train") == [{"text": "a"}, {"text": "b"}]
    assert files.fields("a.xlsx:test") == [{"text": "c"}]
    assert "has 'train', 'test'" in files.error("a.xlsx:other")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.xlsx", workbook(S=[["text"], ["#N/A"]]), "cell A2 holds the error #N/A"),
        ("a.xlsx", workbook(S=[["text"], ["=B2&C2"]]), "cell A2 holds a formula that was never computed"),
        ("a.xlsx", b"text\na\n", "is no Excel workbook"),
        ("a.jsonl", gzip.compress(b'{"text": "a"}'), "cannot be read as utf-8-sig text"),
    ],
    ids=range(4),
)
def test_files_that_are_not_what_they_seem(files, name, content, expected):
    assert expected in files.error(name, content)


def test_a_merged_cell_counts_wherever_it_reaches(files):
    book = openpyxl.Workbook()
    for row in ["Title"], ["prompt", "chosen", "rejected"], ["p", "a", "b"], [None, "c"], [], ["q", "d", "e"]:
        book.active.append(row)
    for cells in "A1:C1", "A3:A5", "B4:D5":
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    assert ["".join(row.values()) for row in files.fields("a.xlsx")] == ["pab", "pcc", "pcc", "qde"]


def test_a_folder_of_parts_as_spark_writes_it(files):
    for folder, texts in ("label=0", ["a", "b"]), ("label=1", []), ("label=2", ["c"]), ("_temporary", ["x"]):
        files.write("table.parquet/_SUCCESS", "")
        files.write(f"table.parquet/{folder}/.part-00000.snappy.parquet.crc", "crc")
        table = pa.table({"text": pa.array(texts, pa.string())})
        parquet.write_table(table, f"table.parquet/{folder}/part-00000-9f3c-c000.snappy.parquet")
    assert files.fields("table.parquet") == [
        {"text": text, "label": label} for text, label in [("a", 0), ("b", 0), ("c", 2)]
    ]
    Path("table.parquet/label=2").rename("table.parquet/label=3")
    assert files.fields("table.parquet")[2]["label"] == 3


def test_a_folder_with_several_splits_is_refused(files):
    Path("parts").mkdir()
    parquet.write_table(pa.table({"text": ["a"]}), "parts/train-00000.parquet")
    assert files.fields("parts") == [{"text": "a"}]
    parquet.write_table(pa.table({"text": ["b"]}), "parts/test-00000.parquet")
    assert "Name its files" in files.error("parts")
