import datetime
import json
import os
import pickle
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet

from nemo_lite.data.readers import sources
from nemo_lite.data.rows import records


def texts(rows):
    return [row.fields["text"] for row in rows]


def test_globs_and_several_sources_in_order(files):
    files.write("parts/2.jsonl", [{"text": "b"}])
    files.write("parts/1.jsonl", [{"text": "a"}])
    files.write("parts/3.jsonl", "")
    rows = files.read("parts/*.jsonl", files.write("[c].csv", "text\nc\n"), "parts/1.jsonl")
    assert texts(rows) == ["a", "b", "c", "a"]
    assert rows.notes == [
        "data.train names parts/1.jsonl 2 times, so its rows repeat.",
        "parts/3.jsonl has no rows.",
    ]


def test_slices_cross_batches_and_files_and_survive_pickling(files, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", 40)
    expected = [str(number) for number in range(14)]
    files.write("a.jsonl", [{"text": text} for text in expected[:8]])
    files.write("b.jsonl", [{"text": text} for text in expected[8:]])
    rows = pickle.loads(pickle.dumps(files.read("a.jsonl", "b.jsonl")))
    for start in range(16):
        for stop in range(16):
            assert texts(rows.slice(start, stop)) == expected[start:stop]
    assert (len(rows), rows[9].place, rows[-1].place) == (14, "b.jsonl, line 2", "b.jsonl, line 6")
    with pytest.raises(IndexError):
        rows[14]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("parts/gone.jsonl", "data.train: parts/gone.jsonl does not exist"),
        ("gone", "OWNER/NAME"),
        ("parts/*.csv", "no file matches parts/*.csv"),
        ("parts", "is a folder, but no saved data set"),
        ("parts/a.xls", "is in no format that is read"),
        ("parts/a.jsonl[:5]", "set data.max_rows"),
        ("s3://bucket/a.jsonl", "is a URL"),
    ],
)
def test_bad_sources(files, name, expected):
    files.write("parts/a.xls", "x")
    assert expected in files.error(name)


def test_the_stamp_follows_the_content(files):
    def stamp(name, text):
        return sources.find_sources("data.train", [files.write(name, [{"text": text}])])[0].parts[0].stamp

    assert stamp("a.jsonl", "a") == stamp("moved.jsonl", "a") != stamp("a.jsonl", "b")


def test_the_cache_follows_the_settings(files):
    files.write("a.csv", "text,other\né,b\n")
    assert texts(files.read("a.csv")) == ["é"]
    assert texts(files.read("a.csv", encoding="cp1252")) == ["Ã©"]
    assert texts(files.read("a.csv", columns={"text": "other"})) == ["b"]


def test_the_cache_is_reused_renewed_and_mended(files, monkeypatch):
    first = files.read(files.write("a.csv", "Title\ntext,label\na,1\n"))
    with monkeypatch.context() as patch:
        patch.delattr(sources.LocalPart, "records")
        again = files.read("a.csv")
    assert (list(again), again.notes) == (list(first), first.notes)
    next(files.cache.rglob("*.arrow")).write_bytes(b"cut")
    assert texts(files.read("a.csv")) == ["a"]
    assert texts(files.read(files.write("a.csv", "Title\ntext,label\nb,1\n"))) == ["b"]


def test_an_unwritable_cache_names_its_key(files):
    files.write("cache", "a file")
    assert files.error("a.csv", "text\na\n").startswith("cache_dir: cannot write")


def test_parquet_rows_carry_nothing_from_other_rows(files):
    def chat(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]

    extras = {"day": datetime.date(2024, 1, 2), "blob": b"\xff"}
    written = [{"messages": chat(x=1), "label": 1}, {"messages": chat(y="007")}]
    parquet.write_table(pa.Table.from_pylist([row | extras for row in written]), "a.parquet")
    rows = files.read("a.parquet")
    assert json.dumps([row.fields for row in rows]) == json.dumps(written)
    assert (rows[1].place, rows[1].original["day"]) == ("a.parquet, row 2", "2024-01-02")
    assert rows[1].original["blob"] == {"base64": "/w=="}
    assert "b.parquet is damaged" in files.error("b.parquet", Path("a.parquet").read_bytes()[:-9])


def test_saved_data_sets(files):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "extra")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert texts(files.read("saved", "saved:extra", "saved/extra")) == ["train", "extra", "extra"]
    assert texts(files.read("saved", key="data.val")) == ["validation"]
    assert texts(files.read("saved/train/*.arrow")) == ["train"]
    assert "no split 'test'. It has 'train', 'validation', 'extra'" in files.error("saved", key="data.test")


def test_json_features_of_a_saved_data_set(files):
    written = {"messages": [{"role": "user", "content": "007"}], "tools": [{"a": None}, {"b": 1}]}
    features = datasets.Features({column: datasets.List(datasets.Json()) for column in written})
    datasets.Dataset.from_list([written], features=features).save_to_disk("saved")
    (row,) = files.read("saved")
    assert row.fields == row.original == written


def test_a_file_that_is_saved_again_while_it_is_read_leaves_no_entry(files, monkeypatch):
    content, read = [{"text": "a"}, {"text": "b"}], sources.LocalPart.records

    def read_during_a_save(part, reading):
        files.write("a.jsonl", content[:1])
        yield from read(part, reading)
        files.write("a.jsonl", content)

    files.write("a.jsonl", content)
    os.utime("a.jsonl", (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(sources.LocalPart, "records", read_during_a_save)
        assert "a.jsonl changed while it was read" in files.error("a.jsonl")
    assert files.fields("a.jsonl") == content


def test_max_rows_caps_each_source_and_reads_no_further(files):
    for name in "a1", "a2", "b":
        files.write(f"{name}.jsonl", [{"text": f"{name}-{number}"} for number in range(3)])
    files.write("a3.jsonl", "broken")
    rows = files.read("a*.jsonl", "b.jsonl", max_rows=4)
    assert texts(rows) == ["a1-0", "a1-1", "a1-2", "a2-0", "b-0", "b-1", "b-2"]
    assert (rows.source_names, rows.source_starts) == (["a*.jsonl", "b.jsonl"], [0, 4])
    assert texts(files.read("a*.jsonl", "b.jsonl", max_rows=[1, None])) == ["a1-0", "b-0", "b-1", "b-2"]
    assert len(files.read("b.jsonl", key="data.val", max_rows=[1, None])) == 3


@pytest.mark.parametrize("bounds", [":3", "5:9", "-4:", ":-15", "10%:45%", "75%:", ":1000"])
def test_a_slice_takes_the_rows_that_datasets_takes(files, monkeypatch, bounds):
    monkeypatch.setattr(records, "BATCH_BYTES", 40)
    whole = datasets.Dataset.from_dict({"text": list(map(str, range(17)))})
    datasets.DatasetDict({"train": whole}).save_to_disk("saved")
    [span] = datasets.ReadInstruction.from_spec(f"train[{bounds}]").to_absolute({"train": 17})
    expected = whole[span.from_ : span.to]["text"]
    assert texts(files.read(f"saved:train[{bounds}]")) == expected
    assert texts(files.read(f"saved:train[{bounds}]", max_rows=2)) == expected[:2]
